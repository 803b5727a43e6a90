"""`stream`: residual blocks of leaky integrators. Causal, spikes only, constant work per bin.

Each block mixes its input, smooths every channel with its own learned time constant, and adds a SiLU
of the result back. The recurrence is element-wise, so training and replay are matrix products over all
bins at once, and a live step is one compiled call.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor, nn
from torch.nn import functional

from cortexserve.errors import InputError
from models.emg import kernels
from models.emg.decoder import Layout, Trace

FIRST_TIME_CONSTANTS_S = (0.04, 1.0)


@dataclass(frozen=True)
class StreamSizes:
    width: int = 160
    hidden: int = 192
    layers: int = 3
    dropout: float = 0.2

    def __post_init__(self) -> None:
        if min(self.width, self.hidden, self.layers) < 1 or self.dropout >= 1:
            raise InputError("width, hidden and layers must be at least 1, and dropout under 1.")


def _smooth(drive: Tensor, rate: Tensor, backwards: bool = False) -> Tensor:
    levels = torch.empty_like(drive)
    rows = list(zip(drive.unbind(), levels.unbind(), strict=True))
    level = torch.zeros_like(drive[0])
    for row, out in reversed(rows) if backwards else rows:
        level = torch.lerp(level, row, rate, out=out)
    return levels


class _Smooth(torch.autograd.Function):
    """Each bin moves the level by the share `rate` towards the drive, over (bins, batch, channels).

    Autograd through the loop would spend most of a training step on bookkeeping. A slow channel's rate
    keeps its precision in bf16, which its decay, being close to 1, would not.
    """

    @staticmethod
    def forward(context: Any, drive: Tensor, rate: Tensor) -> Tensor:
        levels = _smooth(drive, rate)
        context.save_for_backward(drive, levels, rate)
        return levels

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        drive, levels, rate = context.saved_tensors
        by_drive = _smooth(gradients[0], rate, backwards=True)
        pull = drive.clone()
        pull[1:] -= levels[:-1]
        return by_drive, pull.mul_(by_drive).sum((0, 1)) / rate


def drop(values: Tensor, share: float) -> Tensor:
    """Dropout, with `share` rounded to 256ths. torch's own draws a number for each value, which on a CPU
    takes as long as the matrix products; here one serves eight."""
    kept = max(1, round(256 * (1 - share)))
    words = torch.empty(-(-values.numel() // 8), dtype=torch.int64, device=values.device)
    draws = words.random_(-(2**63), None).view(torch.uint8)[: values.numel()].view(values.shape)
    return values * draws.le_(kept - 1).to(values.dtype).mul_(256 / kept)


class Block(nn.Module):
    def __init__(self, sizes: StreamSizes, bin_size_s: float) -> None:
        super().__init__()
        self.expand = nn.Linear(sizes.width, sizes.hidden)
        time_constants = torch.tensor(np.geomspace(*FIRST_TIME_CONSTANTS_S, sizes.hidden)).float()
        self.decay_logit = nn.Parameter(torch.exp(-bin_size_s / time_constants).logit(1e-6))
        self.dropout = sizes.dropout
        self.contract = nn.Linear(sizes.hidden, sizes.width)

    def forward(self, latent: Tensor) -> Tensor:
        drive = self.expand(latent)
        active = functional.silu(_Smooth.apply(drive, (-self.decay_logit).sigmoid().to(drive.dtype)))
        return latent + self.contract(drop(active, self.dropout) if self.training else active)


class Stream(nn.Module):
    def __init__(self, layout: Layout, sizes: StreamSizes) -> None:
        super().__init__()
        self.feature_count = sizes.width
        self.embed = nn.Linear(layout.units, sizes.width)
        self.blocks = nn.ModuleList(Block(sizes, layout.bin_size_s) for _ in range(sizes.layers))
        self.emg_head = nn.Linear(sizes.width, len(layout.muscles))
        self.spike_head = nn.Linear(sizes.width, layout.units)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Scaled inputs (batch, bins, units), from a fresh state, to features and EMG for every bin."""
        latent = self.embed(inputs.transpose(0, 1).contiguous())
        for block in self.blocks:
            latent = block(latent)
        return latent.transpose(0, 1), self.emg_head(latent).transpose(0, 1)

    def decode(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Features (batch, width) and EMG (batch, muscles) for the last bin of each window."""
        features, emg = self(inputs)
        return features[:, -1], emg[:, -1]


class StreamStepper:
    """It runs on the CPU whatever the device: a trip to a GPU takes longer than the step."""

    slice_bins = 256
    device = "cpu"

    def __init__(self, network: Stream, device: torch.device) -> None:
        weights = {name: tensor.numpy() for name, tensor in network.state_dict().items()}

        def by_layer(name: str) -> np.ndarray:
            return np.stack([weights[f"blocks.{layer}.{name}"] for layer in range(len(network.blocks))])

        self._decay = expit(by_layer("decay_logit"))
        gain = (1 - self._decay) / 2
        self._embed, self._head = weights["embed.weight"], weights["emg_head.weight"]
        self._expand = by_layer("expand.weight") * gain[..., None]
        self._contract, self._spike_head = by_layer("contract.weight"), weights["spike_head.weight"]
        expanding = self._expand, by_layer("expand.bias") * gain, self._decay
        rest = self._contract, by_layer("contract.bias"), self._head, weights["emg_head.bias"]
        self._weights = [*map(kernels.aligned, [self._embed, weights["embed.bias"], *expanding, *rest])]

    def start(self, layout: Layout) -> np.ndarray:
        return np.zeros_like(self._decay)

    def advance(
        self, states: np.ndarray, inputs: np.ndarray, layout: Layout
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        after = states.copy()
        _, features, prediction = self._run(after, inputs)
        return after, features, prediction

    def trace(self, inputs: np.ndarray) -> Trace:
        fresh = np.zeros((len(inputs), *self._decay.shape), np.float32)
        levels, features, prediction = self._run(fresh, inputs)

        def back(by_prediction: np.ndarray) -> np.ndarray:
            by_latent = by_prediction[:, ::-1] @ self._head
            for layer in reversed(range(len(self._decay))):
                bent = np.tanh(level := levels[layer, :, ::-1])
                by_levels = by_latent @ self._contract[layer] * ((1 + bent) * (1 + level * (1 - bent)))
                for window in by_levels:
                    kernels.leak(np.zeros_like(window[0]), window, self._decay[layer])
                by_latent += by_levels @ self._expand[layer]
            return (by_latent @ self._embed)[:, ::-1]

        return Trace(features, prediction, back)

    def next_inputs(self, features: np.ndarray) -> np.ndarray:
        return features @ self._spike_head.T

    def _run(self, states: np.ndarray, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        (sessions, layers, channels), bins = states.shape, inputs.shape[1]
        levels = np.zeros((layers, sessions, bins, channels), np.float32)
        features = np.zeros((sessions, bins, len(self._embed)), np.float32)
        prediction = np.zeros((sessions, bins, len(self._head)), np.float32)
        kernels.advance_stream(
            states, np.ascontiguousarray(inputs), levels, features, prediction, *self._weights
        )
        return levels, features, prediction
