"""Saying how long `cortexfm` will train on this CPU, from a moment's work."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from models.emg.decoder import Layout
from models.emg.decoders.cortexfm.network import CortexFM, CortexFMSizes, Layer
from training.core.loop import rank
from training.core.step import Schedule

# Enough to keep the cores busy, and few enough to take a fraction of a second.
PROBE_TOKENS = 4000

logger = logging.getLogger(__name__)


def step_seconds(run: Callable[[], Tensor]) -> float:
    """A forward and backward pass, the second time."""
    for _ in range(2):
        began = time.perf_counter()
        run().sum().backward()
    return time.perf_counter() - began


def forecast(layout: Layout, sizes: CortexFMSizes, schedule: Schedule, before_s: float = 0.0) -> None:
    """Times a few windows through one layer and what surrounds it. `before_s` is the teacher's share."""
    tokens = sizes.window * (1 + len(layout.muscles))
    windows = min(schedule.batch_size, math.ceil(PROBE_TOKENS / tokens))
    network, layer = CortexFM(layout, replace(sizes, layers=1)), Layer(sizes)
    inputs, emg = (torch.randn(windows, sizes.window, width) for width in layout.shape[:2])
    states = torch.randn(windows, tokens, sizes.width, requires_grad=True)
    seconds = step_seconds(lambda: network.emg_head(network(inputs, emg)[1]))
    seconds += (sizes.layers - 1) * step_seconds(lambda: layer(states))
    if rank() == 0:
        logger.warning(
            "Training cortexfm on this CPU will take about %s. --model stream is more accurate, and trains "
            "in a minute or two.",
            duration(before_s + seconds * schedule.batch_size / windows * schedule.steps),
        )


def duration(seconds: float) -> str:
    for name, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {name}"
    return f"{max(2, seconds):.0f} seconds"
