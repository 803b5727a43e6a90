"""`linear`, the built-in decoder: a bank of causal filters whose readout comes from a calibration alone."""

from functools import lru_cache
from typing import Any

import numpy as np

from models.emg import kernels
from models.emg.decoder import Adaptable, Calibration, Layout
from models.emg.scaling import Scaling, UnitStatistics, standard_scaling

TIME_CONSTANTS_S = (0.05, 0.15, 0.5)


@lru_cache(maxsize=16)
def _decays(units: int, bin_size_s: float) -> np.ndarray:
    return np.exp(-bin_size_s / np.array(TIME_CONSTANTS_S, np.float32)).repeat(units)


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
        decays, after = _decays(layout.units, layout.bin_size_s), states.copy()
        levels = np.concatenate([inputs] * len(TIME_CONSTANTS_S), axis=2) * (1 - decays)
        for session in range(len(after)):
            kernels.leak(after[session].ravel(), levels[session], decays)
        return after, levels, np.zeros((*inputs.shape[:2], len(layout.muscles)), np.float32)
