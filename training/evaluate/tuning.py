"""The card's two fine-tunings: the EMG head alone, or the backbone's LayerNorms alone."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from cortexserve.errors import InputError
from models.emg.decoders.cortexfm.network import CortexFM
from models.emg.decoders.loading import DecoderModel
from models.emg.decoders.stream import Stream
from training.core.loop import Job, processes, train
from training.core.step import Schedule
from training.emg.data import constant
from training.emg.objectives import squared_error
from training.emg.outputs import labels
from training.emg.recipes import STREAM_WINDOW_S
from training.evaluate.days import FINE_TUNING, Day

LEARNING_RATE = 1e-3
BATCH_SIZES = {"cortexfm": 8, "stream": 32}


def tunable(network: CortexFM | Stream, method: str) -> list[nn.Parameter]:
    """The weights that `head_tuning` or `layernorm_tuning` changes."""
    if method == "head_tuning":
        return list(network.emg_head.parameters())
    modules = (network.backbone if isinstance(network, CortexFM) else network).modules()
    return [weight for norm in modules if isinstance(norm, nn.LayerNorm) for weight in norm.parameters()]


class _LastBin(nn.Module):
    """The error at the last bin of each window, decoded as in service: no EMG in the input, no dropout."""

    def __init__(self, network: CortexFM | Stream, inputs: np.ndarray, emg: np.ndarray) -> None:
        super().__init__()
        self.network, self.inputs = network, constant(inputs)
        self.emg, self.known = constant(np.nan_to_num(emg)), constant(np.isfinite(emg))

    def forward(self, bins: Tensor) -> dict[str, Tensor]:
        _, estimate = self.network.eval().decode(self.inputs[bins])
        return {"loss": squared_error(estimate, self.emg[bins[:, -1]], self.known[bins[:, -1]])}


def fine_tune(
    model: DecoderModel,
    method: str,
    days: Sequence[Day],
    inputs: Sequence[np.ndarray],
    steps: int,
    device: torch.device,
) -> DecoderModel:
    """A copy of `model`, tuned on the calibration bins of all `days`, whose scaled spikes are `inputs`."""
    network = copy.deepcopy(model.network).requires_grad_(False)
    window = getattr(model.sizes, "window", 0) or max(2, round(STREAM_WINDOW_S / model.layout.bin_size_s))
    before = ((window - 1, 0), (0, 0))  # silence, so that no window reaches into another day
    emg = np.concatenate([np.pad(labels(day.calibration), before, constant_values=np.nan) for day in days])
    ends = np.flatnonzero(np.isfinite(emg).any(axis=1))
    if not len(ends):
        raise InputError("The calibration bins hold no EMG to fine-tune on.")
    targets = (emg - model.emg_units.mean) / model.emg_units.scale
    objective = _LastBin(network, np.concatenate([np.pad(one, before) for one in inputs]), targets).to(device)

    def sample(random: np.random.Generator, size: int) -> list[Tensor]:
        return [torch.from_numpy(random.choice(ends, (size, 1)) - np.arange(window)[::-1])]

    weights = [weight.requires_grad_() for weight in tunable(network, method)]
    # Every calibration bin is trained on and the last step is kept, so there is nothing to validate.
    job = Job(objective, [{"params": weights, "lr": LEARNING_RATE}], sample, lambda: {"score": 0.0})
    with processes(device):  # makes it the current GPU, on which the step is captured
        train(job, Schedule(steps, BATCH_SIZES[model.kind], steps // 10, 0.0, validate_every=steps), seed=0)
    network.zero_grad()

    used = [day.entry | {"stage": FINE_TUNING} for day in days]
    record = {"method": method, "steps": steps, "learning_rate": LEARNING_RATE}
    training = model.training | {
        "recordings": [*model.training.get("recordings", []), *used],
        "fine_tuning": [*model.training.get("fine_tuning", []), record],
    }
    return replace(model, network=network.cpu(), training=training)
