"""Spike times to counts per bin. A bin is [start, end); the last one also holds its end."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from cortexserve.counts import MAX_COUNT
from cortexserve.errors import InputError, LimitError

MAX_BIN_SIZE_S = 1.0
MAX_VALUES = 2_000_000_000
SPIKES_AT_ONCE = 2**16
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
    (times, sizes), bins = _gather(spike_times), whole_bins(duration_s, bin_size_s)
    check_size(bins, len(sizes))
    edges = start_s + np.arange(bins + 1) * bin_size_s
    slack = max(ROUNDING_S, 2 * np.spacing(np.abs(edges).max()))
    edges[:-1] -= slack
    edges[-1] += slack
    return _count(times, sizes, edges[:-1], edges[1:])


def bin_spikes_at(spike_times: Iterable[ArrayLike], ends: np.ndarray, bin_size_s: float) -> np.ndarray:
    """Counts, uint8 (bins, units), in the bins that end at the rising timestamps `ends`, as FALCON has them.

    A bin starts at the timestamp before it or, after a pause, `bin_size_s` before its own.
    """
    starts = ends - bin_size_s
    steps = np.diff(ends)
    joined = (steps < bin_size_s) | np.isclose(steps, bin_size_s)
    starts[1:][joined] = ends[:-1][joined]
    return _count(*_gather(spike_times), starts, ends)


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


def _gather(spike_times: Iterable[ArrayLike]) -> tuple[np.ndarray, list[int]]:
    """All units' spikes end to end, and how many each has. A live bin cannot afford a pass for each unit."""
    try:
        trains = [np.asarray(times, np.float64) for times in spike_times]
        times = np.concatenate(trains)
    except (TypeError, ValueError):
        times = None
    if times is None or times.ndim != 1:
        raise InputError("spike_times must hold one list of times, in seconds, for each unit.")
    return times, [len(train) for train in trains]


def _count(spikes: np.ndarray, sizes: list[int], starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    owners = np.arange(len(sizes), dtype=np.int32).repeat(sizes)
    if not (finite := np.isfinite(spikes)).all():
        unit = owners[finite.argmin()]
        raise InputError(f"The spike times of unit {unit} hold NaN or infinity: remove those entries.")
    _check_seconds(spikes, sizes, starts[0], ends[-1])
    ends = np.append(ends[:-1], np.nextafter(ends[-1], np.inf))
    counts = np.zeros((len(ends), len(sizes)), np.uint8)
    for first in range(0, len(spikes), SPIKES_AT_ONCE):
        times, units = (part[first : first + SPIKES_AT_ONCE] for part in (spikes, owners))
        bins = starts.searchsorted(times, "right") - 1
        inside = (bins >= 0) & (times < ends[bins])
        cells, within = np.unique((bins * len(sizes) + units)[inside], return_counts=True)
        within += counts.flat[cells]
        if within.max(initial=0) > MAX_COUNT:
            number, unit = divmod(cells[within.argmax()], len(sizes))
            raise InputError(
                f"Unit {unit} has {within.max()} spikes in bin {number}, over the limit of {MAX_COUNT}. "
                "Remove the artefact, or use smaller bins."
            )
        counts.flat[cells] = within
    return counts


def _check_seconds(spikes: np.ndarray, sizes: list[int], start: float, end: float) -> None:
    """Milliseconds read as seconds run far past the bins and make every unit nearly silent.

    Both signs are needed: a short stretch of a long recording shows only the first.
    """
    last = spikes.max(initial=0)
    if last <= 100 * max(end, end - start, 1.0):
        return
    per_active_unit = len(spikes) / np.count_nonzero(sizes)
    if per_active_unit < 0.2 * (last - spikes.min()):
        raise InputError(
            f"The spike times run to {last:g}, but the bins end at {end:g} s. They look like milliseconds "
            "or sample numbers: convert them to seconds."
        )
