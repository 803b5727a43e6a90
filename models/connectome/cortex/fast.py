"""Cortex's forward pass for serving. `Cortex.forward` is its oracle."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from models.connectome.cortex.network import Cortex
from models.tuning import onednn_linear

BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class _Layer(NamedTuple):
    """Each field is a weight and a bias."""

    attention_norm: tuple[Tensor, Tensor]
    attention_in: tuple[Tensor, Tensor]
    attention_out: tuple[Tensor, Tensor]
    feedforward_norm: tuple[Tensor, Tensor]
    feedforward_in: tuple[Tensor, Tensor]
    feedforward_out: tuple[Tensor, Tensor]


class FastCortex:
    """Runs the layers' products in `dtype`.

    The first layer, the heads, the residual stream and LayerNorm stay in float32, where they cannot overflow.
    With `triton`, our kernels do the steps between the products. They need float16 and the card's sizes.
    """

    def __init__(self, network: Cortex, dtype: torch.dtype, triton: bool = False) -> None:
        self._network, self._dtype = network, dtype
        self._layers = [self._convert(layer) for layer in network.layers]
        expansion: Any = network.stem[-1]
        self._expansion = expansion.weight.detach().to(dtype), expansion.bias.detach().to(dtype)
        self._add_and_normalise, self._attend = add_and_normalise, attend
        self._linear = onednn_linear if dtype == torch.float32 and network.positions.is_cpu else linear
        if triton:
            from models.connectome.cortex import kernels

            self._add_and_normalise, self._attend = kernels.add_and_normalise, kernels.attend

    def _convert(self, layer: Any) -> _Layer:
        def pair(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
            return weight.detach().to(self._dtype), bias.detach().to(self._dtype)

        attention = layer.self_attn
        return _Layer(
            (layer.norm1.weight, layer.norm1.bias),
            pair(attention.in_proj_weight, attention.in_proj_bias),
            pair(attention.out_proj.weight, attention.out_proj.bias),
            (layer.norm2.weight, layer.norm2.bias),
            pair(layer.linear1.weight, layer.linear1.bias),
            pair(layer.linear2.weight, layer.linear2.bias),
        )

    def __call__(self, edges: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Takes and returns what `Cortex.forward` does."""
        network, config = self._network, self._network.config
        stream = network.positions[0].repeat(len(edges), 1)
        stem = network.stem[:-1](edges).to(self._dtype)
        branch = self._linear(stem, *self._expansion).view_as(stream)
        for layer in self._layers:
            normal = self._add_and_normalise(stream, branch, layer.attention_norm)
            attended = self._attend(self._linear(normal, *layer.attention_in), config.tokens, config.heads)
            branch = self._linear(attended, *layer.attention_out)
            normal = self._add_and_normalise(stream, branch, layer.feedforward_norm)
            # The GELU runs inside the product, which spares a pass over the widest tensor.
            hidden = self._linear(normal, *layer.feedforward_in, gelu=True)
            branch = self._linear(hidden, *layer.feedforward_out)
        return network.read_out(stream.add_(branch.nan_to_num_()).unflatten(0, (-1, config.tokens)))


def linear(rows: Tensor, weight: Tensor, bias: Tensor, gelu: bool = False) -> Tensor:
    if gelu:
        return torch._addmm_activation(bias, rows, weight.T, use_gelu=True)
    return functional.linear(rows, weight, bias)


def add_and_normalise(stream: Tensor, branch: Tensor, norm: tuple[Tensor, Tensor]) -> Tensor:
    """Add `branch` to `stream` (rows, width) in place, and return the stream's LayerNorm.

    A branch that overflows saturates, so that the stream stays finite.
    """
    stream += branch.nan_to_num_()
    return functional.layer_norm(stream, stream.shape[-1:], *norm).to(branch.dtype)


def attend(packed: Tensor, tokens: int, heads: int) -> Tensor:
    """Attention within each subject's tokens, from q, k and v side by side (rows, 3 × width)."""
    query, key, value = packed.unflatten(1, (3, heads, -1)).unflatten(0, (-1, tokens)).permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2).flatten(0, 1)
