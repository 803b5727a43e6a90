"""`stream`: residual blocks of leaky integrators. Causal, spikes only, constant work per bin.

Each block mixes its input, smooths every channel with its own learned time constant, and adds a SiLU
of the result back. The recurrence is element-wise, so training and replay are matrix products over all
bins at once, and a live step is a few dozen numpy calls.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cortexserve.errors import InputError
from models.emg.decoder import Layout, Trace
from models.emg.decoders.linear import leak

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
    """The network's weights laid out for numpy, whose calls cost a fraction of torch's.

    It runs on the CPU whatever the device: a trip to a GPU takes longer than the step.
    """

    slice_bins = 256
    device = "cpu"

    def __init__(self, network: Stream, device: torch.device) -> None:
        blocks: Any = network.blocks
        decays = [block.decay_logit.sigmoid() for block in blocks]
        expansions, biases = [], []
        # The biases of the residual stream are constants, so they are carried here and added once.
        carried: Tensor = network.embed.bias
        for block, decay in zip(blocks, decays, strict=True):
            # Levels are kept halved, since silu(x) = h (1 + tanh h) for h = x / 2, which cannot overflow.
            gain = (1 - decay) / 2
            expansions.append(block.expand.weight * gain[:, None])
            biases.append(block.expand(carried) * gain)
            carried = carried + block.contract.bias
        # The first block reads the units directly, which is less work than going through the embedding.
        expansions[0] = expansions[0] @ network.embed.weight
        self._blocks = [
            (_matrix(up), _matrix(block.contract.weight))
            for up, block in zip(expansions, blocks, strict=True)
        ]
        self._decays, self._biases = _row(torch.stack(decays)), _row(torch.stack(biases))
        self._embed, self._carried = _matrix(network.embed.weight), _row(carried)
        self._head, self._head_bias = _matrix(network.emg_head.weight), _row(network.emg_head.bias)
        self._spike_head = _matrix(network.spike_head.weight)

    def start(self, layout: Layout) -> np.ndarray:
        return np.zeros_like(self._decays[0])

    def advance(
        self, states: np.ndarray, inputs: np.ndarray, layout: Layout
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        sessions, bins, units = inputs.shape
        source = inputs.reshape(-1, units)
        latent = source.dot(self._embed)
        # What a single bin inherits, for all layers in one call.
        after = states * self._decays
        after += self._biases
        for layer, (expand, contract) in enumerate(self._blocks):
            if bins == 1:
                levels = after[:, layer]
                levels += source.dot(expand)
            else:
                levels = source.dot(expand) + self._biases[:, layer]
                by_bin = levels.reshape(sessions, bins, -1)
                after[:, layer] = leak(states[:, layer], by_bin, self._decays[:, layer])
            active = np.tanh(levels)
            active *= levels
            active += levels
            latent += active.dot(contract)
            source = latent
        latent += self._carried
        emg = latent.dot(self._head)
        emg += self._head_bias
        return after, latent.reshape(sessions, bins, -1), emg.reshape(sessions, bins, -1)

    def trace(self, inputs: np.ndarray) -> Trace:
        bins, batch, units = inputs.shape
        source = inputs.reshape(-1, units)
        latent, slopes = source.dot(self._embed), []
        for layer, (expand, contract) in enumerate(self._blocks):
            levels = source.dot(expand) + self._biases[:, layer]
            self._smooth(levels.reshape(bins, batch, -1), layer)
            bent = np.tanh(levels)
            slopes.append((levels, bent))
            latent += (levels * (1 + bent)).dot(contract)
            source = latent
        latent += self._carried

        def back(by_prediction: np.ndarray) -> np.ndarray:
            by_latent = by_prediction.reshape(bins * batch, -1).dot(self._head.T)
            for layer, (expand, contract) in reversed(list(enumerate(self._blocks))):
                levels, bent = slopes[layer]
                by_levels = by_latent.dot(contract.T) * ((1 + bent) * (1 + levels * (1 - bent)))
                self._smooth(by_levels.reshape(bins, batch, -1)[::-1], layer)
                if layer:
                    by_latent += by_levels.dot(expand.T)
            return (by_levels.dot(expand.T) + by_latent.dot(self._embed.T)).reshape(inputs.shape)

        prediction = latent.dot(self._head) + self._head_bias
        return Trace(latent.reshape(bins, batch, -1), prediction.reshape(bins, batch, -1), back)

    def next_inputs(self, features: np.ndarray) -> np.ndarray:
        return features @ self._spike_head

    def _smooth(self, levels: np.ndarray, layer: int) -> None:
        decay = np.tile(self._decays[:, layer], (levels.shape[1], 1))
        for earlier, level in pairwise(levels):
            level += decay * earlier


def _matrix(weight: Tensor) -> np.ndarray:
    return weight.detach().T.contiguous().numpy()


def _row(vector: Tensor) -> np.ndarray:
    """Shaped like a single bin, for which numpy then skips its broadcasting, most of a small call's cost."""
    return vector.detach().numpy()[None]
