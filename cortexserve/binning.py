"""Spike times to counts per bin. A bin is [start, end); the last one also holds its end."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from cortexserve.counts import MAX_COUNT
from cortexserve.errors import InputError, LimitError

MAX_BIN_SIZE_S = 1.0
MAX_VALUES = 2_000_000_000
# Far below any rig's clock tick, and far above the rounding in sums such as 3 × 0.02.
ROUNDING_S = 1e-9


def bin_spikes(
    spike_times: Iterable[ArrayLike], bin_size_s: float, duration_s: float, *, start_s: float = 0.0
) -> np.ndarray:
    """Counts, uint8 (bins, units), in the whole bins of the `duration_s` seconds from `start_s`.

    `spike_times` holds one array of seconds per unit, in any order. Spikes outside the bins are left out.
    """
    check_bin_size(bin_size_s)
    if not np.isfinite([start_s, duration_s]).all() or whole_bins(duration_s, bin_size_s) < 1:
        raise InputError("start_s and duration_s must be finite, and duration_s at least one bin long.")
    trains, bins = _trains(spike_times), whole_bins(duration_s, bin_size_s)
    check_size(bins, len(trains))
    edges = start_s + np.arange(bins + 1) * bin_size_s
    slack = max(ROUNDING_S, 2 * np.spacing(np.abs(edges).max()))
    edges[:-1] -= slack
    edges[-1] += slack
    return _count(trains, edges[:-1], edges[1:])


def bin_spikes_at(spike_times: Iterable[ArrayLike], ends: np.ndarray, bin_size_s: float) -> np.ndarray:
    """Counts, uint8 (bins, units), in the bins that end at the rising timestamps `ends`, as FALCON has them.

    A bin starts at the timestamp before it or, after a pause, `bin_size_s` before its own.
    """
    starts = ends - bin_size_s
    steps = np.diff(ends)
    joined = (steps < bin_size_s) | np.isclose(steps, bin_size_s)
    starts[1:][joined] = ends[:-1][joined]
    return _count(_trains(spike_times), starts, ends)


def whole_bins(duration_s: float, bin_size_s: float) -> int:
    """0.3 / 0.1 is just under 3 in floating point, yet 0.3 s holds three bins of 0.1 s."""
    return int(duration_s / bin_size_s + 1e-4)


def check_bin_size(bin_size_s: float) -> None:
    if not 0 < bin_size_s <= MAX_BIN_SIZE_S:
        raise InputError(
            f"The bin size is {bin_size_s:g} s, but must be above 0 and at most {MAX_BIN_SIZE_S:g} s. "
            "Give times in seconds, not milliseconds: 0.02 for 20 ms."
        )


def check_size(rows: float, columns: int) -> None:
    if rows * columns > MAX_VALUES:
        raise LimitError(
            f"{rows:,.0f} steps of {columns} channels are over the limit of {MAX_VALUES:,} values. "
            "Check that times are in seconds, or split the recording."
        )


def _trains(spike_times: Iterable[ArrayLike]) -> list[np.ndarray]:
    try:
        trains = [np.asarray(times, np.float64) for times in spike_times]
    except (TypeError, ValueError):
        trains = []
    if not trains or any(train.ndim != 1 for train in trains):
        raise InputError("spike_times must hold one list of times, in seconds, for each unit.")
    for unit, train in enumerate(trains):
        if not np.isfinite(train).all():
            raise InputError(f"The spike times of unit {unit} hold NaN or infinity: remove those entries.")
    return [np.sort(train) for train in trains]


def _count(trains: list[np.ndarray], starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    _check_seconds(trains, starts[0], ends[-1])
    counts = np.empty((len(trains), len(ends)), np.uint8)
    for unit, train in enumerate(trains):
        before_end = train.searchsorted(ends)
        before_end[-1] = train.searchsorted(ends[-1], "right")
        within = before_end - train.searchsorted(starts)
        if within.max() > MAX_COUNT:
            raise InputError(
                f"Unit {unit} has {within.max()} spikes in bin {within.argmax()}, over the limit of "
                f"{MAX_COUNT}. Remove the artefact, or use smaller bins."
            )
        counts[unit] = within
    return np.ascontiguousarray(counts.T)


def _check_seconds(trains: list[np.ndarray], start: float, end: float) -> None:
    """Milliseconds read as seconds run far past the bins and make every unit nearly silent.

    Both signs are needed: a short stretch of a long recording shows only the first.
    """
    active = [train for train in trains if len(train)]
    if not active:
        return
    first, last = min(train[0] for train in active), max(train[-1] for train in active)
    if last > 100 * max(end, end - start, 1.0) and np.mean([len(t) for t in active]) < 0.2 * (last - first):
        raise InputError(
            f"The spike times run to {last:g}, but the bins end at {end:g} s. They look like milliseconds "
            "or sample numbers: convert them to seconds."
        )
