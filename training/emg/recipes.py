"""The recipes of `training.pretrain`: sizes, schedule and objective for each model."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cortexserve.errors import InputError
from models.emg.decoders.cortexfm.network import CortexFM, CortexFMSizes
from models.emg.decoders.stream import Stream, StreamSizes
from training.core.loop import Job, train
from training.core.options import override
from training.core.step import Schedule
from training.emg.data import EmgData
from training.emg.forecast import forecast, step_seconds
from training.emg.objectives import (
    Augmentation,
    CardObjective,
    DecodeObjective,
    Decoding,
    Pretraining,
    StreamObjective,
)
from training.emg.validation import last_bin_score, stream_validation, validation_windows

CARD_EPOCHS = 50
STREAM_STEPS, STREAM_WINDOW_S, STREAM_BINS_PER_BATCH = 2500, 4.8, 3072
MIN_STEPS_BETWEEN_VALIDATIONS = 20
TEACHER_BATCH = 48
# Compiling takes half a minute, which a shorter run would not win back.
COMPILE_FROM_STEPS = 3000

SMALL: dict[str, dict[str, Any]] = {
    "cortexfm": {
        "width": 64,
        "heads": 2,
        "layers": 2,
        "feedforward": 128,
        "positions": 16,
        "window": 16,
        "steps": 2000,
        "warmup_steps": 100,
        "learning_rate": 2e-3,
    },
    "stream": {"width": 64, "hidden": 96, "layers": 2, "steps": 600, "batch_size": 32},
}
# What --from changes in the defaults: trained weights need few steps, and long ones would undo them.
GOING_ON: dict[str, dict[str, Any]] = {
    "cortexfm": {"steps": 2000, "warmup_steps": 100, "learning_rate": 2e-4},
    "stream": {"steps": 600, "muon_rate": 0.008},
}


@dataclass(frozen=True)
class Plan:
    """A run, ready to start. `settings` are all that `--config` could have changed, as they stand."""

    network: CortexFM | Stream
    sizes: CortexFMSizes | StreamSizes
    job: Job
    schedule: Schedule
    settings: dict[str, Any]


@dataclass(frozen=True)
class Rate:
    learning_rate: float


@dataclass(frozen=True)
class StreamTraining:
    window: int
    spike_weight: float = 3.0
    muon_rate: float = 0.02
    muon_decay: float = 0.1


def plan_stream(data: EmgData, settings: Mapping[str, Any], seed: int, device: torch.device) -> Plan:
    window = min(256, max(12, round(STREAM_WINDOW_S / data.layout.bin_size_s)))
    batch_size = min(64, 8 * round(STREAM_BINS_PER_BATCH / window / 8))
    schedule = _schedule(
        settings, STREAM_STEPS, batch_size, warmup_steps=50, weight_decay=0.2, average=0.05, cpu_bf16=True
    )
    parts = override(settings, StreamSizes(), schedule, Rate(6e-3), Augmentation(), StreamTraining(window))
    sizes, schedule, rate, augment, own = parts
    if own.window < 2:
        raise InputError("window must be at least 2.")
    torch.manual_seed(seed)
    network = Stream(data.layout, sizes)
    objective = StreamObjective(network, data, augment, own.spike_weight).to(device)
    sample, validation = _sampler(data, own.window, augment.time_warp)
    hidden = [weight for weight in network.blocks.parameters() if weight.ndim == 2]
    groups = _groups([weight for weight in network.parameters() if weight not in set(hidden)], rate)
    groups.append({"params": hidden, "lr": own.muon_rate, "weight_decay": own.muon_decay, "muon": True})
    job = Job(objective, groups, sample, stream_validation(network, data, validation, own.window))
    return Plan(network, sizes, job, schedule, _flatten(parts))


def plan_card(data: EmgData, settings: Mapping[str, Any], seed: int, device: torch.device) -> Plan:
    steps = math.ceil(CARD_EPOCHS * len(data.counts) / (CortexFMSizes.window * 8))
    schedule = _schedule(settings, steps, 8, warmup_steps=500, weight_decay=0.01)
    parts = override(settings, CortexFMSizes(), schedule, Rate(3e-4), Pretraining())
    sizes, schedule, rate, pretraining = parts
    sample, validation = _sampler(data, sizes.window, 0.0)
    if device.type == "cpu":
        forecast(data.layout, sizes, schedule)
    torch.manual_seed(seed)
    network = CortexFM(data.layout, sizes)
    objective = CardObjective(network, data, pretraining).to(device)
    _compile(objective, schedule, device)
    windows = validation_windows(validation, sizes.window, schedule).to(device)

    def validate() -> dict[str, float]:
        # The same masks each time, and unrelated windows in each batch for the contrast.
        torch.manual_seed(seed)
        batches = windows[torch.randperm(len(windows))[:256]].split(schedule.batch_size)
        with torch.compiler.set_stance("force_eager"):
            loss = torch.stack([objective(bins)["loss"] for bins in batches]).mean().item()
        return last_bin_score(network, data, windows) | {"score": -loss, "loss": loss}

    groups = [{"params": list(network.parameters()), "lr": rate.learning_rate}]
    return Plan(network, sizes, Job(objective, groups, sample, validate), schedule, _flatten(parts))


def plan_decode(data: EmgData, settings: Mapping[str, Any], seed: int, device: torch.device) -> Plan:
    """Trains a `stream` teacher first."""
    schedule = _schedule(settings, 16000, 8, warmup_steps=500, weight_decay=0.05, average=0.05)
    sizes = CortexFMSizes(dropout=0.0, attention_dropout=0.0)
    parts = override(settings, sizes, schedule, Rate(7e-4), Pretraining(), Decoding(), Augmentation())
    sizes, schedule, rate, pretraining, decoding, augment = parts
    sample, validation = _sampler(data, sizes.window, augment.time_warp)

    teacher_steps = max(1, min(decoding.teacher_steps, schedule.steps // 2))
    lesson = {"steps": teacher_steps, "window": max(2, sizes.window), "batch_size": TEACHER_BATCH}
    teacher = plan_stream(data, lesson, seed, device)
    assert isinstance(teacher.network, Stream)
    if device.type == "cpu":
        batch = teacher.job.sample(np.random.default_rng(seed), TEACHER_BATCH)
        teaching_s = teacher_steps * step_seconds(lambda: teacher.job.objective(*batch)["loss"])
        forecast(data.layout, sizes, schedule, teaching_s)
    train(teacher.job, replace(teacher.schedule, validate_every=teacher_steps), seed=seed)

    torch.manual_seed(seed)
    network = CortexFM(data.layout, sizes)
    _start_from_clock(network)
    objective = DecodeObjective(network, data, pretraining, decoding, augment, teacher.network).to(device)
    _compile(objective, schedule, device)
    windows = validation_windows(validation, sizes.window, schedule).to(device)
    job = Job(
        objective,
        _groups(list(network.parameters()), rate),
        sample,
        lambda: last_bin_score(network, data, windows),
    )
    return Plan(network, sizes, job, schedule, _flatten(parts))


def _schedule(settings: Mapping[str, Any], steps: int, batch_size: int, **others: Any) -> Schedule:
    """A default schedule that validates ten times, however many steps the user asks for."""
    asked = settings.get("steps")
    every = max(MIN_STEPS_BETWEEN_VALIDATIONS, (asked if isinstance(asked, int) else steps) // 10)
    return Schedule(steps, batch_size, validate_every=every, **others)


def _compile(objective: CardObjective, schedule: Schedule, device: torch.device) -> None:
    """Part by part, so that the ten layers share one compilation."""
    if device.type == "cuda" and schedule.steps >= COMPILE_FROM_STEPS:
        network = objective.network
        for part in (network.spike_tokenizer, network.emg_tokenizer, *network.backbone.layers):
            part.compile(dynamic=False, options={"combo_kernels": True})
        objective.card_losses = torch.compile(objective.card_losses, dynamic=False)  # type: ignore[method-assign]


@torch.no_grad()
def _start_from_clock(network: CortexFM) -> None:
    """Give both position tables the same sinusoids, so that a bin's tokens can find each other at once."""
    sizes = network.sizes
    waves = sizes.width // 4
    angles = torch.arange(sizes.positions)[:, None] * torch.logspace(0.2, -1.5, waves)
    for table in (network.spike_tokenizer.positions, network.emg_tokenizer.positions):
        table[:, : 2 * waves] += 0.5 * torch.cat([angles.sin(), angles.cos()], dim=1)
    network.spike_tokenizer.units.mul_(3)
    network.emg_tokenizer.muscles.mul_(10)
    network.modality.mul_(10)


def _groups(weights: Sequence[Tensor], rate: Rate) -> list[dict[str, Any]]:
    """Weight decay for the matrices alone: on biases and time constants it only distorts."""
    return [
        {"params": [w for w in weights if w.ndim > 1], "lr": rate.learning_rate},
        {"params": [w for w in weights if w.ndim < 2], "lr": rate.learning_rate, "weight_decay": 0.0},
    ]


def _sampler(
    data: EmgData, window: int, time_warp: float
) -> tuple[Callable[[np.random.Generator, int], list[Tensor]], np.ndarray]:
    """A sampler of training windows as bin numbers, and the bins to validate on."""
    ages = np.arange(window)[::-1]
    training, validation = data.window_ends(math.ceil(window * (1 + time_warp)))

    def sample(random: np.random.Generator, size: int) -> list[Tensor]:
        speeds = 1 + time_warp * random.uniform(-1, 1, (size, 1))
        return [torch.from_numpy(random.choice(training, (size, 1)) - (ages * speeds).round().astype(int))]

    return sample, validation


def _flatten(parts: list[Any]) -> dict[str, Any]:
    return {name: value for part in parts for name, value in asdict(part).items()}
