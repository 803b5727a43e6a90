"""A day's firing statistics, and the input scaling that makes one day look like another."""

from dataclasses import dataclass

import numpy as np

from cortexserve.counts import MAX_COUNT
from models.emg import kernels

# Added to each unit's deviation, so that a nearly silent unit's rare spike is not amplified.
DEVIATION_FLOOR = 0.2


@dataclass(frozen=True)
class UnitStatistics:
    """Per unit: the mean count in a bin, the variance of its count in a second, and the mean and standard
    deviation of the count's square root. Bins of array-wide bursts are left out."""

    rate: np.ndarray
    second_variance: np.ndarray
    root_mean: np.ndarray
    root_deviation: np.ndarray


def burst_threshold(usual_total: float) -> float:
    """A bin whose count over all units is above this is an artefact, not firing."""
    return 4 * usual_total + 5


def measure_units(spikes: np.ndarray, bin_size_s: float) -> UnitStatistics:
    totals = spikes.sum(axis=1)
    calm = spikes[totals <= burst_threshold(float(totals.mean()))]
    second = min(len(calm), max(1, round(1 / bin_size_s)))
    seconds = calm[: len(calm) // second * second].reshape(-1, second, calm.shape[1]).sum(axis=1)
    roots = np.sqrt(calm, dtype=np.float32)
    figures = calm.mean(axis=0), seconds.var(axis=0), roots.mean(0, float), roots.std(0, float)
    return UnitStatistics(*(figure.astype(np.float32) for figure in figures))


@dataclass(frozen=True)
class Scaling:
    """Input = count × gain + offset, from the count's square root if `root`, and clipped at ±`limit`.

    An `adapter` (units, units) then mixes the units, so that each plays the part that the network knows it
    in.
    """

    root: bool
    gain: np.ndarray
    offset: np.ndarray
    limit: float
    adapter: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self.adapter is not None:  # the kernel reads it by columns
            object.__setattr__(self, "adapter", np.asfortranarray(self.adapter, np.float32))

    def __call__(self, spikes: np.ndarray) -> np.ndarray:
        """uint8 (bins, units) to float32."""
        inputs = np.empty(spikes.shape, np.float32)
        kernels.scale(spikes, self.root, self.gain, self.offset, self.limit, self.adapter, inputs)
        return inputs


def standard_scaling(statistics: UnitStatistics, limit: float = 4.0) -> Scaling:
    """The z-score of each unit's square root, which evens out Poisson noise and the day's gains."""
    gain = 1 / (statistics.root_deviation + DEVIATION_FLOOR)
    return Scaling(True, gain, -statistics.root_mean * gain, limit)


def no_scaling(statistics: UnitStatistics) -> Scaling:
    """Raw counts, as the card's recipe takes them."""
    return Scaling(False, np.ones_like(statistics.rate), np.zeros_like(statistics.rate), float(MAX_COUNT))


SCALINGS = {"standard": standard_scaling, "none": no_scaling}
