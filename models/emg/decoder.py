"""What every decoder offers, and the plain data that a session pairs it with."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from models.emg.scaling import Scaling, UnitStatistics

RESTING_QUANTILE, PEAK_MARGIN = 0.005, 0.05


@dataclass(frozen=True)
class Layout:
    """The shape of a decoder's input and output."""

    units: int
    muscles: tuple[str, ...]
    bin_size_s: float
    unit_ids: tuple[str, ...] | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Layout":
        unit_ids = fields.get("unit_ids")
        return cls(
            fields["units"], tuple(fields["muscles"]), fields["bin_size_s"], unit_ids and tuple(unit_ids)
        )


@dataclass(frozen=True)
class Readout:
    """EMG = prediction × scale + features @ weights + bias, held between `low` and `high`. All float32."""

    scale: np.ndarray
    weights: np.ndarray
    bias: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def __call__(self, features: np.ndarray, prediction: np.ndarray) -> np.ndarray:
        """(bins, features) and (bins, muscles) to (bins, muscles)."""
        # With [None], a single bin needs no broadcasting, which is most of a small call's cost.
        emg = features.dot(self.weights)
        emg += prediction * self.scale[None]
        emg += self.bias[None]
        return np.minimum(np.maximum(emg, self.low[None]), self.high[None])


def output_range(emg: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each muscle's resting level and a little over its peak, so that no burst throws the output far."""
    low, high = np.nanquantile(emg, [RESTING_QUANTILE, 1], axis=0)
    return low, high + PEAK_MARGIN * (high - low)


@dataclass(frozen=True)
class Calibration:
    """Everything that is fitted to one day.

    `columns` gives, for each of the decoder's units, its column among the `width` that the rig sends,
    or -1 if the rig lacks it. It is None when the rig sends the decoder's units in order.
    """

    layout: Layout
    statistics: UnitStatistics
    scaling: Scaling
    readout: Readout
    width: int
    columns: np.ndarray | None = None

    def arrange(self, spikes: np.ndarray) -> np.ndarray:
        return arrange(spikes, self.columns)


def arrange(spikes: np.ndarray, columns: np.ndarray | None) -> np.ndarray:
    """Counts (bins, width) in the decoder's order of units. Absent units are silent."""
    return spikes if columns is None else spikes[:, columns] * (columns >= 0)


class Decoder(Protocol):
    """Stateless: a session's state is an array that the caller keeps."""

    name: str
    fingerprint: str
    #: The checkpoint's own pooled scaling and output range; None if only a calibration makes it usable.
    uncalibrated: Calibration | None
    #: The most bins, over all sessions, to give `advance` at once without keeping others waiting.
    slice_bins: int
    #: Facts for /models.
    description: dict[str, Any]

    def scaling(self, statistics: UnitStatistics) -> Scaling:
        """The input scaling for a day with these statistics."""

    def start(self, layout: Layout) -> np.ndarray:
        """The state before the first bin."""

    def advance(
        self, states: np.ndarray, inputs: np.ndarray, layout: Layout
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Take states (sessions, ...) through scaled inputs (sessions, bins, units), changing neither.

        Returns new states, features (sessions, bins, features) and a prediction (sessions, bins, muscles).
        """
