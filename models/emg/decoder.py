"""What every decoder offers, and the plain data that a session pairs it with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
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

    @property
    def shape(self) -> tuple[int, int, float]:
        """What sessions must have in common to share a batch."""
        return self.units, len(self.muscles), self.bin_size_s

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
        """(..., bins, features) and (..., bins, muscles) to (..., bins, muscles)."""
        emg = features @ self.weights
        emg += prediction * self.scale
        emg += self.bias
        return np.minimum(np.maximum(emg, self.low), self.high)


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
        return spikes if self.columns is None else arrange(spikes, self.columns)

    @cached_property
    def alone(self) -> tuple[Scaling, Readout]:
        """The scaling and the readout, shaped like one bin of one session."""
        scaling, readout = self.scaling, self.readout
        rows = {name: part[None, None] for name, part in vars(readout).items() if name != "weights"}
        return replace(scaling, gain=scaling.gain[None, None], offset=scaling.offset[None, None]), replace(
            readout, **rows
        )


def together(calibrations: Sequence[Calibration]) -> tuple[Scaling, Readout]:
    """One scaling and one readout for arrays (sessions, bins, ...) of one decoder's sessions.

    A call of numpy costs more than a bin's numbers do, and twice as much if it must broadcast.
    """
    if len(calibrations) == 1:
        return calibrations[0].alone
    scalings, readouts = zip(*[each.alone for each in calibrations], strict=True)
    rows = [(each.scale, each.bias, each.low, each.high) for each in readouts]
    scale, bias, low, high = map(np.concatenate, zip(*rows, strict=True))
    gain, offset = map(np.concatenate, zip(*[(each.gain, each.offset) for each in scalings], strict=True))
    weights = np.array([each.weights for each in readouts])
    return replace(scalings[0], gain=gain, offset=offset), Readout(scale, weights, bias, low, high)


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
