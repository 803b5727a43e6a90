"""What the LSTM and POYO share: training for a time, and standing in a `Session` as a decoder."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from models.emg.decoder import Calibration, Readout
from models.emg.scaling import SCALINGS
from training.core.step import cpu_has_bf16
from training.emg.data import EmgData

VALIDATIONS = 5


def autocast() -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=cpu_has_bf16())


def train_for(
    budget_s: float,
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss: Callable[[np.ndarray], Tensor],
    ends: tuple[np.ndarray, np.ndarray],
    batch_size: int,
    hold: float,
) -> int:
    """Returns the steps taken, and leaves the weights that did best on `stream`'s validation stretches.

    `loss` takes the last bins of windows. The rate holds for that share of the time, then falls as a cosine.
    """
    random, peak = np.random.default_rng(0), optimizer.param_groups[0]["lr"]
    training, validation = ends
    validation = validation[np.linspace(0, len(validation) - 1, 96).astype(int)]
    spent, steps, tried = 0.0, 0, []
    while spent < budget_s:
        began = time.process_time()
        falling = max(0.0, (spent / budget_s - hold) / (1 - hold))
        optimizer.param_groups[0]["lr"] = peak * (1 + math.cos(math.pi * falling)) / 2
        network.train().zero_grad()
        with autocast():
            error = loss(random.choice(training, batch_size))
        error.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        spent, steps = spent + time.process_time() - began, steps + 1
        if spent >= budget_s * (len(tried) + 1) / VALIDATIONS:
            network.eval()
            with torch.no_grad(), autocast():
                error = sum(loss(part).item() for part in np.split(validation, 6))
            tried.append((error, [weight.detach().clone() for weight in network.parameters()]))
    for weight, best in zip(network.eval().parameters(), min(tried, key=lambda one: one[0])[1], strict=True):
        weight.data = best
    return steps


class NetworkDecoder:
    """The parts of the `Decoder` protocol that do not depend on the network."""

    slice_bins = 400
    adaptable = None

    def __init__(self, name: str, data: EmgData, scaling: str, features: int) -> None:
        self.name = self.fingerprint = name
        self.scaling: Any = SCALINGS[scaling]
        self.description: dict[str, Any] = {}
        units, layout = data.emg_units, data.layout
        weights = np.zeros((features, len(layout.muscles)), np.float32)
        readout = Readout(units.scale, weights, units.mean, units.low, units.high)
        self.uncalibrated = Calibration(
            layout, data.statistics, self.scaling(data.statistics), readout, layout.units
        )
