"""What makes a valid array of spike counts."""

import numpy as np
from numpy.typing import ArrayLike

from cortexserve.errors import InputError

MAX_COUNT = 255
# Rates are often stored in single precision, or to a few digits.
ROUNDING = 0.05


def as_counts(values: ArrayLike) -> np.ndarray:
    """Check spike counts and return them as uint8 (bins, units). A flat list is one bin."""
    try:
        counts = np.array(values, ndmin=2, copy=None)
    except ValueError:
        raise InputError("The rows of spikes differ in length: give every bin one count per unit.") from None
    if counts.ndim != 2 or counts.size == 0:
        raise InputError("spikes must hold at least one bin of counts, shaped bins × units.")
    if counts.dtype == np.uint8:
        return counts
    if counts.dtype.kind not in "iuf":
        raise InputError(f"spikes must be whole numbers from 0 to {MAX_COUNT}.")
    whole = counts.clip(0, MAX_COUNT).round()
    wrong = whole != counts
    if wrong.any():
        row, unit = np.argwhere(wrong)[0]
        raise InputError(
            f"The count of unit {unit} in bin {row} is {_fault(counts[row, unit])}: "
            f"spikes must be whole numbers from 0 to {MAX_COUNT}."
        )
    return whole.astype(np.uint8)


def spikes_per_value(values: np.ndarray, step: float, name: str) -> float:
    """1 for counts, and `step` for rates in Hz, which are whole multiples of one spike in a step."""
    levels = np.unique(values[values != 0]).astype(float)
    for scale in (step, 1):
        whole = (levels * scale).round()
        if (whole >= 1).all() and np.allclose(levels * scale, whole, rtol=0, atol=ROUNDING):
            # Counts that are all multiples of one number are rates, for bins of another size.
            if len(levels) > 2 and np.gcd.reduce(whole.astype(np.int64)) > 1:
                raise InputError(
                    f"{name} moves in steps of {levels[0]:g}, like rates in bins of {1 / levels[0]:g} s, but "
                    f"its rows are given as {step:g} s. Correct its times."
                )
            return scale
    raise InputError(
        f"{name} holds neither counts nor rates of whole spikes in bins of {step:g} s. If it is smoothed or "
        "normalised, give the counts that it was made from."
    )


def _fault(count: float) -> str:
    if np.isnan(count):
        return "NaN"
    if count < 0:
        return "negative"
    return "too large" if count > MAX_COUNT else "fractional"
