"""`linear`, the built-in decoder: a bank of causal filters whose readout comes from a calibration alone."""

from functools import lru_cache
from typing import Any

import numpy as np

from models.emg.decoder import Adaptable, Calibration, Layout
from models.emg.scaling import Scaling, UnitStatistics, standard_scaling

TIME_CONSTANTS_S = (0.05, 0.15, 0.5)


def leak(state: np.ndarray, drive: np.ndarray, decay: np.ndarray) -> np.ndarray:
    """Turn `drive` (sessions, bins, ...) in place into level = drive + decay × the level a bin earlier.

    Returns the last level.
    """
    for number in range(drive.shape[1]):
        level = drive[:, number]
        level += decay * state
        state = level
    return state


@lru_cache(maxsize=16)
def _filters(bin_size_s: float) -> tuple[np.ndarray, np.ndarray]:
    decay = np.exp(-bin_size_s / np.array(TIME_CONSTANTS_S, np.float32))[:, None]
    return decay, 1 - decay


class LinearDecoder:
    name = "linear"
    fingerprint = "linear-1"
    uncalibrated: Calibration | None = None
    # Its readout already weighs each unit anew.
    adaptable: Adaptable | None = None
    slice_bins = 256

    def __init__(self) -> None:
        self.description: dict[str, Any] = {"model": self.name, "parameters": 0, "device": "cpu"}

    def scaling(self, statistics: UnitStatistics) -> Scaling:
        return standard_scaling(statistics, limit=3.0)

    def start(self, layout: Layout) -> np.ndarray:
        return np.zeros((len(TIME_CONSTANTS_S), layout.units), np.float32)

    def advance(
        self, states: np.ndarray, inputs: np.ndarray, layout: Layout
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        sessions, bins, _ = inputs.shape
        decay, gain = _filters(layout.bin_size_s)
        levels = inputs[:, :, None] * gain
        states = leak(states, levels, decay)
        prediction = np.zeros((sessions, bins, len(layout.muscles)), np.float32)
        return states, levels.reshape(sessions, bins, -1), prediction
