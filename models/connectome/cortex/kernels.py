"""Triton kernels for the steps between Cortex's matrix products, each one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

HALF_MAX = tl.constexpr(65504.0)


@triton.jit
def _add_and_normalise(
    stream: tensor, branch: tensor, gain: tensor, bias: tensor, normal: tensor, WIDTH: constexpr
) -> None:
    channels = tl.arange(0, WIDTH)
    cells = tl.program_id(0) * WIDTH + channels
    token = tl.load(stream + cells) + tl.clamp(tl.load(branch + cells).to(tl.float32), -HALF_MAX, HALF_MAX)
    tl.store(stream + cells, token)
    token -= tl.sum(token) / WIDTH
    token *= tl.rsqrt(tl.sum(token * token) / WIDTH + 1e-5)
    tl.store(normal + cells, token * tl.load(gain + channels) + tl.load(bias + channels))


@triton.jit
def _attend(packed: tensor, attended: tensor, WIDTH: constexpr, TOKENS: constexpr, HEAD: constexpr) -> None:
    rows = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]
    channels = tl.program_id(0) * HEAD + tl.arange(0, HEAD)[None, :]
    queries = packed + rows * 3 * WIDTH + channels
    scores = tl.dot(tl.load(queries), tl.trans(tl.load(queries + WIDTH))) * HEAD**-0.5
    shares = tl.exp(scores - tl.max(scores, 1)[:, None])
    shares /= tl.sum(shares, 1)[:, None]
    tl.store(attended + rows * WIDTH + channels, tl.dot(shares.to(tl.float16), tl.load(queries + 2 * WIDTH)))


def add_and_normalise(stream: Tensor, branch: Tensor, norm: tuple[Tensor, Tensor]) -> Tensor:
    normal = torch.empty_like(branch)
    _add_and_normalise[(len(stream),)](stream, branch, *norm, normal, stream.shape[1], num_warps=2)
    return normal


def attend(packed: Tensor, tokens: int, heads: int) -> Tensor:
    width = packed.shape[1] // 3
    attended = packed.new_empty(len(packed), width)
    _attend[heads, len(packed) // tokens](packed, attended, width, tokens, width // heads, num_warps=2)
    return attended
