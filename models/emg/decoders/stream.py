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
from models.emg.decoder import Layout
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


class _Smooth(torch.autograd.Function):
    """level = decay × the level a bin earlier + (1 − decay) × drive, over (bins, batch, channels).

    Autograd through the loop would spend most of a training step on bookkeeping.
    """

    @staticmethod
    def forward(context: Any, drive: Tensor, decay: Tensor) -> Tensor:
        levels = drive * (1 - decay)
        for earlier, level in pairwise(levels.unbind()):
            level.addcmul_(earlier, decay)
        context.save_for_backward(drive, levels, decay)
        return levels

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        drive, levels, decay = context.saved_tensors
        total = gradients[0].clone()
        for later, row in pairwise(reversed(total.unbind())):
            row.addcmul_(later, decay)
        by_decay = (total[1:] * levels[:-1]).sum((0, 1)) - (total * drive).sum((0, 1))
        return total.mul_(1 - decay), by_decay


class Block(nn.Module):
    def __init__(self, sizes: StreamSizes, bin_size_s: float) -> None:
        super().__init__()
        self.expand = nn.Linear(sizes.width, sizes.hidden)
        time_constants = torch.tensor(np.geomspace(*FIRST_TIME_CONSTANTS_S, sizes.hidden)).float()
        self.decay_logit = nn.Parameter(torch.exp(-bin_size_s / time_constants).logit(1e-6))
        self.dropout = nn.Dropout(sizes.dropout)
        self.contract = nn.Linear(sizes.hidden, sizes.width)

    def forward(self, latent: Tensor) -> Tensor:
        levels = _Smooth.apply(self.expand(latent).float(), self.decay_logit.sigmoid())
        return latent + self.contract(self.dropout(functional.silu(levels)))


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
        latent = self.embed(inputs.transpose(0, 1).contiguous()).float()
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


def _matrix(weight: Tensor) -> np.ndarray:
    return weight.detach().T.contiguous().numpy()


def _row(vector: Tensor) -> np.ndarray:
    """Shaped like a single bin, for which numpy then skips its broadcasting, most of a small call's cost."""
    return vector.detach().numpy()[None]
