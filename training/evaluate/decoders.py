"""Two decoders that only evaluation needs: the Wiener baseline, and a memory around any other."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from models.emg.calibration.fitting import MIN_BINS
from models.emg.decoder import Adaptable, Calibration, Decoder, Layout
from models.emg.decoding import slices
from models.emg.scaling import Scaling, UnitStatistics, standard_scaling

WIENER_TAPS, WIENER_TAP_S = 10, 0.05


class WienerDecoder:
    """Each unit's recent past as ten taps. With the calibration's ridge on them, that is a Wiener filter."""

    name = fingerprint = "wiener"
    uncalibrated: Calibration | None = None
    adaptable: Adaptable | None = None
    slice_bins = 4096

    def __init__(self) -> None:
        self.description: dict[str, Any] = {}

    def scaling(self, statistics: UnitStatistics) -> Scaling:
        return standard_scaling(statistics)

    def start(self, layout: Layout) -> np.ndarray:
        bins_per_tap = max(1, round(WIENER_TAP_S / layout.bin_size_s))
        return np.zeros((WIENER_TAPS * bins_per_tap - 1, layout.units), np.float32)

    def advance(
        self, states: np.ndarray, inputs: np.ndarray, layout: Layout
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        sessions, bins, units = inputs.shape
        history = np.concatenate([states, inputs], axis=1)
        lags = sliding_window_view(history, states.shape[1] + 1, axis=1)
        taps = lags.reshape(sessions, bins, units, WIENER_TAPS, -1).mean(axis=-1)
        prediction = np.zeros((sessions, bins, len(layout.muscles)), np.float32)
        return history[:, bins:], taps.reshape(sessions, bins, -1), prediction


class Remembering:
    """`decoder`, except that a state and inputs which it has met before are not computed again.

    Methods that differ only in their readout so share one pass, yet each runs in a session.
    `on_bins` is told of the bins that are really decoded.
    """

    # The calibration curve's lengths are multiples of this, so its points share their blocks too.
    slice_bins = MIN_BINS

    def __init__(self, decoder: Decoder, on_bins: Callable[[int], None]) -> None:
        self._decoder, self._on_bins = decoder, on_bins
        self.memory: dict[bytes, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decoder, name)

    def advance(
        self, states: np.ndarray, inputs: np.ndarray, layout: Layout
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        key = hashlib.sha256(states.tobytes() + inputs.tobytes()).digest()
        if key not in self.memory:
            pieces = []
            for bins in slices(inputs.shape[1], self._decoder.slice_bins):
                states, *outputs = self._decoder.advance(states, inputs[:, bins], layout)
                pieces.append(outputs)
                self._on_bins(outputs[0].shape[1])
            features, prediction = (np.concatenate(parts, axis=1) for parts in zip(*pieces, strict=True))
            self.memory[key] = states.copy(), features, prediction
        return self.memory[key]
