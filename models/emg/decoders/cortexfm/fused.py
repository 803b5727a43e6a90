"""`Shortcut` on the Triton kernels: the weights laid out for them, and the order of their launches."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from models.emg.decoders.cortexfm import kernels
from models.emg.decoders.cortexfm.network import Layer

if TYPE_CHECKING:
    from models.emg.decoders.cortexfm.fast import Shortcut

WIDTH, HEADS, WINDOW = 192, 6, 64
LOG2_E = math.log2(math.e)
QUERY_SCALE = LOG2_E / math.sqrt(WIDTH // HEADS)

# The best of a search on an H100, by the largest batch that each suits.
ADVANCE: dict[int, dict[str, int]] = {
    1: {"ROWS": 16, "STEP": 128, "num_warps": 4, "num_stages": 3},
    64: {"ROWS": 64, "STEP": 32, "num_warps": 4, "num_stages": 3},
}
ATTEND = {"ROWS": 64, "STEP": 64, "num_warps": 4, "num_stages": 3}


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
    def __init__(self, shortcut: "Shortcut", largest_batch: int) -> None:
        network = shortcut.network
        self._muscles = network.muscle_count
        self._length = WINDOW * (1 + self._muscles)
        self._projections = [_projection(layer) for layer in shortcut.layers]
        self._remainders = [_remainder(layer) for layer in shortcut.layers]
        spikes = network.spike_tokenizer
        self._embedding = (
            spikes.units.half(),
            spikes.positions[:WINDOW] + network.modality[0],
            spikes.count_scale.abs().item(),
        )
        head: Any = network.emg_head
        norm = network.backbone.norm
        hidden = _folded(head[0], head[1].weight, head[1].bias)
        self._head = norm.weight, norm.bias, *hidden, head[3].weight, head[3].bias.item()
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
        kernels.embed[WINDOW // 16, batch](
            windows, *self._embedding, *self._projections[0], *current, units, length, ROWS=16
        )
        advance = ADVANCE[min(size for size in ADVANCE if size >= batch)]
        attend = ATTEND | {"STEP": math.gcd(ATTEND["STEP"], length - WINDOW)}
        for remainder, projection in zip(self._remainders, self._projections[1:], strict=False):
            kernels.attend[length // attend["ROWS"], HEADS, batch](
                *current[1:], attended, *self._constant, 0, current is self._first, length, **attend
            )
            kernels.advance[(batch * length // advance["ROWS"],)](
                current[0], attended, *remainder, *projection, *self._later, **advance
            )
            current = self._later
        rows = max(16, 1 << (self._muscles - 1).bit_length())
        kernels.attend[1, HEADS, batch](
            *current[1:], attended, *self._constant, length - rows, False, length, **attend | {"ROWS": rows}
        )
        outputs = windows.new_empty(batch, WIDTH + self._muscles)
        kernels.read[(batch,)](
            current[0],
            attended,
            *self._remainders[-1],
            *self._head,
            outputs,
            self._muscles,
            length,
            **ADVANCE[1] | {"ROWS": rows},
        )
        return (outputs,)
