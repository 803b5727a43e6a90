"""Noticing, within a few bins, that the array has gone silent and that it is back."""

from dataclasses import dataclass

import numpy as np

# A bin counts towards a loss if under this share of the usual number of units fire in it, and else against.
QUIET_SHARE = 0.15
# Full silence is a loss after this long. A few stray spikes make it take a little longer.
LOST_AFTER_S = 0.2
# A sparse array waits until it has missed this many spikes, since a shorter silence may be chance.
FEWEST_MISSED = 12


@dataclass(slots=True)
class Silence:
    """A running sum of how far the bins fall short: the signal is lost at `limit`, and back at zero."""

    quiet: float
    limit: float
    shortfall: float = 0.0
    lost: bool = False

    @classmethod
    def at(cls, rate: np.ndarray, bin_size_s: float) -> "Silence":
        """For units with these mean counts in a bin."""
        quiet = QUIET_SHARE * float(-np.expm1(-rate).sum())
        return cls(quiet, max(quiet * LOST_AFTER_S / bin_size_s, QUIET_SHARE * FEWEST_MISSED) - 1e-6)

    def observe(self, spikes: np.ndarray) -> np.ndarray | None:
        """Take in uint8 counts (bins, units). Gives the bins in which the signal is lost, or None for
        none."""
        if len(spikes) == 1 and not self.shortfall and spikes.size - spikes.tobytes().count(0) >= self.quiet:
            return None
        firing = np.count_nonzero(spikes, axis=1).tolist()
        lost = np.zeros(len(spikes), bool)
        for row, units in enumerate(firing):
            self.shortfall = min(max(self.shortfall + self.quiet - units, 0.0), self.limit)
            lost[row] = self.lost = self.shortfall == self.limit or (self.lost and self.shortfall > 0)
        return lost if lost.any() else None
