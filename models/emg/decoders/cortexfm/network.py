"""CortexFM as its card describes it: spike and EMG tokens through one bidirectional transformer."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from cortexserve.errors import InputError
from models.emg.decoder import Layout


@dataclass(frozen=True)
class CortexFMSizes:
    width: int = 192
    heads: int = 6
    layers: int = 10
    feedforward: int = 768
    projection: int = 128
    positions: int = 1024
    window: int = 64
    dropout: float = 0.1
    attention_dropout: float = 0.1

    def __post_init__(self) -> None:
        if min(self.width, self.heads, self.layers, self.feedforward, self.projection, self.window) < 1:
            raise InputError("Every size of cortexfm must be at least 1.")
        if self.width % self.heads or self.window > self.positions:
            raise InputError("width must be a multiple of heads, and window at most positions.")
        if max(self.dropout, self.attention_dropout) >= 1:
            raise InputError("dropout must be under 1.")


def _table(rows: int, width: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(rows, width) * 0.02)


def _head(width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, outputs))


class SpikeTokenizer(nn.Module):
    def __init__(self, units: int, sizes: CortexFMSizes) -> None:
        super().__init__()
        self.count_scale = nn.Parameter(torch.ones(()))
        self.units = _table(units, sizes.width)
        self.positions = _table(sizes.positions, sizes.width)

    def forward(self, inputs: Tensor) -> Tensor:
        """(batch, bins, units) to (batch, bins, width).

        For counts this is the card's log(1 + scale × count). Absolute values keep it defined if the scale
        turns negative, and the sign extends it to z-scores.
        """
        compressed = inputs.sign() * (self.count_scale * inputs).abs().log1p()
        return compressed @ self.units + self.positions[: inputs.shape[1]]


class EMGTokenizer(nn.Module):
    def __init__(self, muscles: int, sizes: CortexFMSizes) -> None:
        super().__init__()
        self.muscles = _table(muscles, sizes.width)
        self.positions = _table(sizes.positions, sizes.width)
        self.value = nn.Sequential(nn.Linear(1, sizes.width), nn.GELU(), nn.Linear(sizes.width, sizes.width))

    def forward(self, emg: Tensor) -> Tensor:
        """(batch, bins, muscles) to (batch, bins, muscles, width)."""
        return self.muscles + self.positions[: emg.shape[1], None] + self.value(emg[..., None])


class Layer(nn.TransformerEncoderLayer):
    """torch's pre-norm encoder layer, calling SDPA directly and so without its copies of q, k and v."""

    def __init__(self, sizes: CortexFMSizes) -> None:
        super().__init__(
            sizes.width,
            sizes.heads,
            sizes.feedforward,
            sizes.dropout,
            "gelu",
            batch_first=True,
            norm_first=True,
        )
        self.self_attn.dropout = sizes.attention_dropout

    def project(self, tokens: Tensor) -> Tensor:
        """(batch, tokens, width) to q, k and v, stacked as (3, batch, heads, tokens, head width)."""
        attention = self.self_attn
        packed = functional.linear(self.norm1(tokens), attention.in_proj_weight, attention.in_proj_bias)
        return packed.unflatten(-1, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)

    def finish(self, tokens: Tensor, attended: Tensor) -> Tensor:
        """The rest of the layer, given attention's result (batch, heads, tokens, head width)."""
        tokens = tokens + self.dropout1(self.self_attn.out_proj(attended.transpose(1, 2).flatten(2)))
        hidden = self.dropout(functional.gelu(self.linear1(self.norm2(tokens))))
        return tokens + self.dropout2(self.linear2(hidden))

    def forward(self, tokens: Tensor) -> Tensor:  # type: ignore[override]
        dropout = self.self_attn.dropout if self.training else 0.0
        query, key, value = self.project(tokens)
        return self.finish(tokens, functional.scaled_dot_product_attention(query, key, value, None, dropout))


class Backbone(nn.Module):
    def __init__(self, sizes: CortexFMSizes) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(Layer(sizes) for _ in range(sizes.layers)))
        self.norm = nn.LayerNorm(sizes.width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(self.layers(tokens))


class CortexFM(nn.Module):
    """EMG tokens lie bin by bin, so that the last bin's come last. Attention does not see their order."""

    def __init__(self, layout: Layout, sizes: CortexFMSizes) -> None:
        super().__init__()
        self.sizes, self.muscle_count, self.feature_count = sizes, len(layout.muscles), sizes.width
        self.spike_tokenizer = SpikeTokenizer(layout.units, sizes)
        self.emg_tokenizer = EMGTokenizer(self.muscle_count, sizes)
        self.modality = _table(2, sizes.width)
        self.backbone = Backbone(sizes)
        self.spike_head = _head(sizes.width, layout.units)
        self.emg_head = _head(sizes.width, 1)
        self.projector = _head(sizes.width, sizes.projection)

    def spike_tokens(self, inputs: Tensor) -> Tensor:
        return self.spike_tokenizer(inputs) + self.modality[0]

    def emg_tokens(self, emg: Tensor) -> Tensor:
        return self.emg_tokenizer(emg).flatten(1, 2) + self.modality[1]

    def forward(self, inputs: Tensor, emg: Tensor) -> tuple[Tensor, Tensor]:
        """Spike inputs (batch, bins, units) and EMG (batch, bins, muscles), with zeros where hidden.

        Returns hidden states for the spikes (batch, bins, width) and the EMG (batch, bins, muscles, width).
        """
        bins = inputs.shape[1]
        hidden = self.backbone(torch.cat([self.spike_tokens(inputs), self.emg_tokens(emg)], dim=1))
        return hidden[:, :bins], hidden[:, bins:].unflatten(1, (bins, -1))

    def read(self, last_bin: Tensor) -> tuple[Tensor, Tensor]:
        """The last bin's hidden EMG states (batch, muscles, width) to features and EMG."""
        return last_bin.mean(1), self.emg_head(last_bin).squeeze(-1)

    def decode(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Features (batch, width) and EMG (batch, muscles) for the last bin, by the plain forward pass."""
        _, hidden = self(inputs, inputs.new_zeros(*inputs.shape[:2], self.muscle_count))
        return self.read(hidden[:, -1])
