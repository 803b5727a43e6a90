"""The recipes of `training.pretrain`: sizes, schedule and objective for each model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cortexserve.errors import InputError
from models.emg.decoders.cortexfm.network import CortexFM, CortexFMSizes
from models.emg.decoders.stream import Stream, StreamSizes
from models.emg.scores import r2
from training.core.loop import Job, train
from training.core.options import override
from training.core.step import Schedule
from training.emg.data import EmgData
from training.emg.objectives import (
    Augmentation,
    CardObjective,
    DecodeObjective,
    Decoding,
    Pretraining,
    StreamObjective,
)

CARD_EPOCHS = 50
STREAM_WINDOW_S, STREAM_BINS_PER_BATCH = 4.8, 6144
MIN_STEPS_BETWEEN_VALIDATIONS = 20
VALIDATION_WINDOWS = 2048
TEACHER_BATCH = 96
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


def plan_stream(data: EmgData, settings: Mapping[str, Any], seed: int, device: torch.device) -> Plan:
    window = min(256, max(12, round(STREAM_WINDOW_S / data.layout.bin_size_s)))
    batch_size = min(64, 8 * round(STREAM_BINS_PER_BATCH / window / 8))
    schedule = _schedule(settings, 8000, batch_size, warmup_steps=100, weight_decay=0.2, average=0.1)
    parts = override(settings, StreamSizes(), schedule, Rate(3e-3), Augmentation(), StreamTraining(window))
    sizes, schedule, rate, augment, own = parts
    if own.window < 2:
        raise InputError("window must be at least 2.")
    torch.manual_seed(seed)
    network = Stream(data.layout, sizes)
    objective = StreamObjective(network, data, augment, own.spike_weight).to(device)
    sample, windows = _windows(data, own.window, augment.time_warp, schedule, device)
    job = Job(objective, _groups(network, rate), sample, lambda: _decoding_score(network, data, windows))
    return Plan(network, sizes, job, schedule, _flatten(parts))


def plan_card(data: EmgData, settings: Mapping[str, Any], seed: int, device: torch.device) -> Plan:
    steps = math.ceil(CARD_EPOCHS * len(data.counts) / (CortexFMSizes.window * 8))
    schedule = _schedule(settings, steps, 8, warmup_steps=500, weight_decay=0.01)
    parts = override(settings, CortexFMSizes(), schedule, Rate(3e-4), Pretraining())
    sizes, schedule, rate, pretraining = parts
    torch.manual_seed(seed)
    network = CortexFM(data.layout, sizes)
    objective = CardObjective(network, data, pretraining).to(device)
    _compile(objective, schedule, device)
    sample, windows = _windows(data, sizes.window, 0.0, schedule, device)

    def validate() -> dict[str, float]:
        # The same masks each time, and unrelated windows in each batch for the contrast.
        torch.manual_seed(seed)
        batches = windows[torch.randperm(len(windows))[:256]].split(schedule.batch_size)
        with torch.compiler.set_stance("force_eager"):
            loss = torch.stack([objective(bins)["loss"] for bins in batches]).mean().item()
        return _decoding_score(network, data, windows) | {"score": -loss, "loss": loss}

    groups = [{"params": list(network.parameters()), "lr": rate.learning_rate}]
    return Plan(network, sizes, Job(objective, groups, sample, validate), schedule, _flatten(parts))


def plan_decode(data: EmgData, settings: Mapping[str, Any], seed: int, device: torch.device) -> Plan:
    """Trains a `stream` teacher first."""
    schedule = _schedule(settings, 16000, 8, warmup_steps=500, weight_decay=0.05, average=0.05)
    sizes = CortexFMSizes(dropout=0.0, attention_dropout=0.0)
    parts = override(settings, sizes, schedule, Rate(7e-4), Pretraining(), Decoding(), Augmentation())
    sizes, schedule, rate, pretraining, decoding, augment = parts

    teacher_steps = max(1, min(decoding.teacher_steps, schedule.steps // 2))
    lesson = {"steps": teacher_steps, "window": max(2, sizes.window), "batch_size": TEACHER_BATCH}
    teacher = plan_stream(data, lesson, seed, device)
    assert isinstance(teacher.network, Stream)
    train(teacher.job, replace(teacher.schedule, validate_every=teacher_steps), seed=seed)

    torch.manual_seed(seed)
    network = CortexFM(data.layout, sizes)
    _start_from_clock(network)
    objective = DecodeObjective(network, data, pretraining, decoding, augment, teacher.network).to(device)
    _compile(objective, schedule, device)
    sample, windows = _windows(data, sizes.window, augment.time_warp, schedule, device)
    job = Job(objective, _groups(network, rate), sample, lambda: _decoding_score(network, data, windows))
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


def _groups(network: CortexFM | Stream, rate: Rate) -> list[dict[str, Any]]:
    """Weight decay for the matrices alone: on biases and time constants it only distorts."""
    weights = list(network.parameters())
    return [
        {"params": [w for w in weights if w.ndim > 1], "lr": rate.learning_rate},
        {"params": [w for w in weights if w.ndim < 2], "lr": rate.learning_rate, "weight_decay": 0.0},
    ]


def _windows(
    data: EmgData, window: int, time_warp: float, schedule: Schedule, device: torch.device
) -> tuple[Callable[[np.random.Generator, int], list[Tensor]], Tensor]:
    """A sampler of training windows, and the fixed validation windows, both as bin numbers."""
    ages = np.arange(window)[::-1]
    training, validation = data.window_ends(math.ceil(window * (1 + time_warp)))

    def sample(random: np.random.Generator, size: int) -> list[Tensor]:
        speeds = 1 + time_warp * random.uniform(-1, 1, (size, 1))
        return [torch.from_numpy(random.choice(training, (size, 1)) - (ages * speeds).round().astype(int))]

    # A short run should not spend longer validating than training.
    count = min(len(validation), VALIDATION_WINDOWS, max(16, schedule.steps * schedule.batch_size // 40))
    ends = validation[np.linspace(0, len(validation) - 1, count).astype(int)]
    return sample, torch.from_numpy(ends[:, None] - ages).to(device)


def _decoding_score(network: CortexFM | Stream, data: EmgData, windows: Tensor) -> dict[str, float]:
    """R² at the last bin of each window, with no EMG in the input."""
    on_gpu = windows.is_cuda
    with torch.compiler.set_stance("force_eager"), torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
        parts = [
            network.decode(data.inputs[bins])[1].float() for bins in windows.split(128 if on_gpu else 16)
        ]
    estimate, last = torch.cat(parts).cpu().numpy(), windows[:, -1]
    truth = data.emg[last].where(data.known[last], torch.nan).cpu().numpy()
    score = (r2(truth, estimate) or 0.0) if np.isfinite(estimate).all() else math.nan
    return {"score": score, "r2": score}


def _flatten(parts: list[Any]) -> dict[str, Any]:
    return {name: value for part in parts for name, value in asdict(part).items()}
