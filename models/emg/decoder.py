"""What every decoder offers, and the plain data that a session pairs it with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from cortexserve.errors import CheckpointError
from models.emg import kernels
from models.emg.scaling import Scaling, UnitStatistics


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

    def __post_init__(self) -> None:
        for name, part in vars(self).items():  # the kernel reads the weights by columns
            object.__setattr__(self, name, np.asfortranarray(part, np.float32))

    def __call__(self, features: np.ndarray, prediction: np.ndarray) -> np.ndarray:
        """(bins, features) and (bins, muscles) to (bins, muscles)."""
        emg = np.zeros(prediction.shape, np.float32)
        given = np.asarray(features, np.float32), np.asarray(prediction, np.float32)
        if not kernels.read_out(*given, self.scale, self.weights, self.bias, self.low, self.high, emg):
            raise CheckpointError(
                "The decoder's weights overflow on this input: train it again.", "not_finite"
            )
        return emg


@dataclass(frozen=True)
class Evidence:
    """What a readout rests on, so that more bins can be weighed against it. It holds no bin.

    The features had this `mean` over so many `bins`, and about the covariance axesᵀ axes + `spare` ×
    identity. `penalty` is the ridge's, and `error` each muscle's mean squared error on bins that it had not
    seen.
    """

    bins: float
    penalty: float
    spare: float
    mean: np.ndarray
    axes: np.ndarray
    emg_mean: np.ndarray
    emg_variance: np.ndarray
    error: np.ndarray


@dataclass(frozen=True)
class Calibration:
    """Everything that is fitted to one day.

    `columns` gives, for each of the decoder's units, its column among the `width` that the rig sends,
    or -1 if the rig lacks it. It is None when the rig sends the decoder's units in order. `emg_names` are
    the columns of its EMG, as it last named them. A checkpoint and format 1 have no `rest` or `evidence`.
    """

    layout: Layout
    statistics: UnitStatistics
    scaling: Scaling
    readout: Readout
    width: int
    columns: np.ndarray | None = None
    rest: np.ndarray | None = None
    evidence: Evidence | None = None
    emg_names: tuple[str, ...] | None = None
    #: The units' rates in bins that were added later, from which drift is then measured.
    watched_rate: np.ndarray | None = None

    @property
    def resting(self) -> np.ndarray:
        """The output at rest. If it was not measured, the nearest to zero."""
        return self.readout.low.clip(0).clip(max=self.readout.high) if self.rest is None else self.rest

    def inputs(self, spikes: np.ndarray) -> np.ndarray:
        """The rig's counts (bins, width) as the decoder takes them."""
        return self.scaling(arrange(spikes, self.columns))


def arrange(spikes: np.ndarray, columns: np.ndarray | None) -> np.ndarray:
    """Counts (bins, width) in the decoder's order of units. Absent units are silent."""
    return spikes if columns is None else spikes[:, columns] * (columns >= 0)


class Trace(NamedTuple):
    """`back` turns a gradient by the prediction into the gradient by the inputs."""

    features: np.ndarray
    prediction: np.ndarray
    back: Callable[[np.ndarray], np.ndarray]


class Adaptable(Protocol):
    """A network that is quick enough to fit an adapter through."""

    def trace(self, inputs: np.ndarray) -> Trace:
        """Take scaled inputs (windows, bins, units) through it, each window from a fresh state."""

    def next_inputs(self, features: np.ndarray) -> np.ndarray:
        """What it expects of each unit in the next bin, apart from a constant."""


class Decoder(Protocol):
    """Stateless: a session's state is an array that the caller keeps."""

    name: str
    fingerprint: str
    #: The checkpoint's own pooled scaling and output range; None if only a calibration makes it usable.
    uncalibrated: Calibration | None
    #: The most bins, over all sessions, to give `advance` at once without keeping others waiting.
    slice_bins: int
    #: None if the decoder goes without an input adapter.
    adaptable: Adaptable | None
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
