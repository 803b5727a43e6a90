"""Where each output rests, and how far it may go."""

import numpy as np

RESTING_QUANTILE, PEAK_MARGIN = 0.005, 0.05
# An envelope may dip this share of its range below zero, through its filters.
UNDERSHOOT = 0.1
# A signal with a large offset has two sides if it dwells this far, as a share of its range, above its lowest.
TWO_SIDED = 0.25


def levels(emg: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's resting level, and the lowest and highest output, so that no burst throws it far.

    An envelope rests at its lowest. A signed signal such as force rests where it dwells, which a
    transducer's offset may put far from zero, and gets the same margin on both sides.
    """
    least, low, high = np.nanquantile(emg, [0, RESTING_QUANTILE, 1], axis=0)
    span = high - low
    dwells = np.array([_mode(column[np.isfinite(column)]) for column in emg.T])
    signed = (low < -UNDERSHOOT * span) | (low > 2 * span)
    two_sided = signed & (dwells - low > np.where(low < 0, UNDERSHOOT, TWO_SIDED) * span)
    rest = np.where(signed, np.maximum(dwells, low), low)
    return rest, np.where(two_sided, least - PEAK_MARGIN * span, low), high + PEAK_MARGIN * span


def _mode(values: np.ndarray) -> float:
    """The middle of the narrowest range that holds a quarter of the values."""
    values, count = np.sort(values), len(values) // 4
    first = int((values[count:] - values[: len(values) - count]).argmin())
    return float(values[first + count // 2])
