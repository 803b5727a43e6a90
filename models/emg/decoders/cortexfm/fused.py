"""`Shortcut` on the Triton kernels: the weights laid out for them, and the order of their launches."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from models.emg.decoders.cortexfm import kernels
from models.emg.decoders.cortexfm.network import Layer
from models.emg.decoders.cortexfm.shortcut import Shortcut
from models.tuning import PathError

WIDTH, HEADS, WINDOW = 192, 6, 64
LOG2_E = math.log2(math.e)
QUERY_SCALE = LOG2_E / math.sqrt(WIDTH // HEADS)

FEW_ROWS = 16
ATTEND = {"ROWS": 64, "STEP": 64, "num_warps": 4, "num_stages": 3}


class Blocks(NamedTuple):
    """Block sizes for the rest of a layer: with few tokens (a batch of 1, or the last bin), and with many."""

    few: dict[str, int]
    many: dict[str, int]


def _blocks(step: int) -> Blocks:
    launch = {"num_warps": 4, "num_stages": 3}
    return Blocks({"ROWS": FEW_ROWS, "STEP": step, **launch}, {"ROWS": 64, "STEP": 32, **launch})


# By the bytes of shared memory that a GPU must allow a block. The first is the best of a search on an H100.
# The others take the longest step through the hidden channels that fits an A100, and an RTX card or L4.
# With Triton 3.7.1, their largest launches ask for 207,872, 107,008 and 57,344 bytes.
BLOCKS = {232_448: _blocks(128), 166_912: _blocks(64), 101_376: _blocks(32)}


def blocks_for(shared_memory: int) -> Blocks:
    fitting = [needed for needed in BLOCKS if needed <= shared_memory]
    if not fitting:
        raise PathError(f"The kernels need {min(BLOCKS):,} bytes of shared memory, not {shared_memory:,}.")
    return BLOCKS[max(fitting)]


def _folded(norm: nn.LayerNorm, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """A linear layer that takes over the gain and bias of the LayerNorm before it."""
    return (weight * norm.weight).half(), bias + weight @ norm.bias


def _projection(layer: Layer) -> tuple[Tensor, Tensor]:
    attention = layer.self_attn
    scale = torch.ones_like(attention.in_proj_bias)
    scale[:WIDTH] = QUERY_SCALE
    return _folded(layer.norm1, attention.in_proj_weight * scale[:, None], attention.in_proj_bias * scale)


def _remainder(layer: Layer) -> tuple[Tensor, ...]:
    out, up, down = layer.self_attn.out_proj, layer.linear1, layer.linear2
    return (
        out.weight.half(),
        out.bias,
        *_folded(layer.norm2, up.weight, up.bias),
        down.weight.half(),
        down.bias,
    )


class Fused:
    @torch.no_grad()
    def __init__(self, shortcut: Shortcut, largest_batch: int, blocks: Blocks) -> None:
        network, self.blocks = shortcut.network, blocks
        self._muscles = network.muscle_count
        self._length = WINDOW * (1 + self._muscles)
        self._projections = [_projection(layer) for layer in shortcut.layers]
        self._remainders = [_remainder(layer) for layer in shortcut.layers]
        spikes = network.spike_tokenizer
        self._embedding = (
            spikes.units.half(),
            spikes.positions[:WINDOW] + network.modality[0],
            spikes.count_scale,
        )
        head: Any = network.emg_head
        norm = network.backbone.norm
        hidden = _folded(head[0], head[1].weight, head[1].bias)
        self._head = norm.weight, norm.bias, *hidden, head[3].weight, head[3].bias
        self._constant = shortcut.emg_attended.contiguous(), (shortcut.emg_log_mass * LOG2_E).contiguous()

        def buffers() -> list[Tensor]:
            """Tokens, their queries and keys, and their values."""
            kinds = (WIDTH, torch.float32), (2 * WIDTH, torch.float16), (WIDTH, torch.bfloat16)
            shape = largest_batch, self._length
            return [norm.weight.new_zeros(*shape, width, dtype=dtype) for width, dtype in kinds]

        # The first layer has buffers of its own, whose EMG part is filled once.
        self._first, self._later = buffers(), buffers()
        query, key, value = shortcut.emg_projected[:, 0].transpose(1, 2).flatten(2)
        constants = shortcut.emg_tokens, torch.cat([query * QUERY_SCALE, key], dim=1), value
        for buffer, constant in zip(self._first, constants, strict=True):
            buffer[:, WINDOW:] = constant
        self._attended = torch.zeros_like(self._later[0], dtype=torch.float16)

    def __call__(self, windows: Tensor) -> tuple[Tensor]:
        """float32 (batch, 64, units) to features and EMG, side by side."""
        batch, _, units = windows.shape
        length, attended, current = self._length, self._attended, self._first
        kernels.embed[WINDOW // FEW_ROWS, batch](
            windows, *self._embedding, *self._projections[0], *current, units, length, ROWS=FEW_ROWS
        )
        advance = self.blocks.few if batch == 1 else self.blocks.many
        for remainder, projection in zip(self._remainders, self._projections[1:], strict=False):
            kernels.attend[length // ATTEND["ROWS"], HEADS, batch](
                *current[1:], attended, *self._constant, 0, length, current is self._first, **ATTEND
            )
            kernels.advance[(batch * length // advance["ROWS"],)](
                current[0], attended, *remainder, *projection, *self._later, **advance
            )
            current = self._later
        groups = math.ceil(self._muscles / FEW_ROWS)
        start = length - groups * FEW_ROWS
        kernels.attend[groups, HEADS, batch](
            *current[1:], attended, *self._constant, start, length, False, **ATTEND | {"ROWS": FEW_ROWS}
        )
        # A single group fills its row, which spares two launches.
        outputs = (windows.new_empty if groups == 1 else windows.new_zeros)(
            batch, groups, WIDTH + self._muscles
        )
        last = *self._remainders[-1], *self._head
        kernels.read[batch, groups](
            current[0], attended, *last, outputs, self._muscles, length, **self.blocks.few
        )
        return (outputs[:, 0] if groups == 1 else outputs.sum(1),)
