"""Putting spike times and a sampled signal, raw EMG or an envelope, into one series of bins."""

from typing import NamedTuple

import numpy as np

from cortexserve.binning import bin_spikes, bin_spikes_at, check_bin_size, check_size
from cortexserve.envelope import MIN_RATE_HZ, bin_with_emg
from cortexserve.errors import InputError

DEFAULT_BIN_SIZE_S = 0.02
JITTER = 0.003
PAUSE = 1.5  # a step this many times the usual one is a pause in the recording


class Binned(NamedTuple):
    """`ends` holds the time at which each bin ends."""

    spikes: np.ndarray
    emg: np.ndarray
    ends: np.ndarray
    bin_size_s: float


def bin_beside(
    trains: list[np.ndarray], values: np.ndarray, times: np.ndarray, kind: str, bin_size_s: float | None
) -> Binned:
    """Without `bin_size_s`, an envelope keeps its bins and raw EMG gets 20 ms."""
    step = usual_step(times)
    fast = step <= 1 / MIN_RATE_HZ
    bin_size_s = bin_size_s or (DEFAULT_BIN_SIZE_S if fast else nominal(step))
    check_bin_size(bin_size_s)
    if kind == "auto" and fast and _is_smooth(values, step):
        raise InputError(
            f"Its EMG has {1 / step:g} samples a second, like raw EMG, but is smooth, like an envelope. "
            "Say which with `prepare --emg-kind raw` or `--emg-kind envelope`."
        )
    if kind == "raw" or (kind == "auto" and fast):
        raw, rate_hz = _evenly_sampled(values, times, step, bin_size_s)
        spikes, emg = bin_with_emg(trains, raw, rate_hz, bin_size_s, start_s=times[0])
        ends = times[0] + np.arange(len(emg)) * bin_size_s
    elif np.isclose(bin_size_s, step, rtol=JITTER):
        spikes, emg, ends = bin_spikes_at(trains, times, bin_size_s), values, times
    elif bin_size_s < step:
        raise InputError(f"Its envelope has one value per {step:g} s, so bins cannot be shorter than that.")
    else:
        spikes = bin_spikes(trains, bin_size_s, times[-1] - times[0] + step, start_s=times[0] - step)
        edges = times[0] - step + np.arange(len(spikes) + 1) * bin_size_s
        emg, ends = _means(values, times.searchsorted(edges + step / 2)), edges[1:]
    _check_clocks(trains, spikes, ends, bin_size_s)
    return Binned(spikes, emg, ends, bin_size_s)


def bin_alone(trains: list[np.ndarray], bin_size_s: float | None) -> Binned:
    """With no signal to set the bins, they run from the whole second of the first spike to the last one."""
    times, bin_size_s = _all_times(trains), bin_size_s or DEFAULT_BIN_SIZE_S
    start, last = np.floor(times.min()), times.max()
    # No clock shows that these are milliseconds, but no units worth decoding fire once in 20 s.
    if len(times) < 0.05 * (last - start) * sum(len(train) > 0 for train in trains):
        raise InputError(
            f"Its {len(times):,} spike times run to {last:g}. They look like milliseconds or sample numbers: "
            "convert them to seconds."
        )
    duration_s = max(1, np.ceil((last - start) / bin_size_s)) * bin_size_s
    spikes = bin_spikes(trains, bin_size_s, duration_s, start_s=start)
    ends = start + np.arange(1, len(spikes) + 1) * bin_size_s
    return Binned(spikes, np.empty((len(spikes), 0)), ends, bin_size_s)


def _all_times(trains: list[np.ndarray]) -> np.ndarray:
    times = np.concatenate(trains)
    if len(times) == 0:
        raise InputError("None of its units has any spike times. Add them to the units table.")
    return times


def usual_step(times: np.ndarray) -> float:
    """The usual time between samples, pauses aside."""
    steps = np.diff(times)
    usual = np.quantile(steps, 0.5, method="lower")
    return float(steps[(steps > usual / PAUSE) & (steps < usual * PAUSE)].mean())


def nominal(step: float) -> float:
    """The bin size that a rig was set to, where its clock's jitter hides it."""
    plain = float(f"{step:.2g}")
    return plain if abs(plain / step - 1) < JITTER else float(f"{step:.8g}")


def _is_smooth(values: np.ndarray, step: float) -> bool:
    """Raw EMG forgets its value within 4 ms, and an envelope hardly moves in that time."""
    lag = max(1, round(0.004 / step))
    thinned = np.ma.masked_invalid(values[::lag])
    ratios = (np.ma.diff(thinned, axis=0).var(axis=0) / thinned.var(axis=0)).compressed()
    return len(ratios) > 0 and bool(np.median(ratios) < 0.05)


def _evenly_sampled(
    values: np.ndarray, times: np.ndarray, step: float, bin_size_s: float
) -> tuple[np.ndarray, float]:
    """The samples on an even clock, with NaN in the pauses, and that clock's rate."""
    check_size((times[-1] - times[0]) / step, values.shape[1])
    places = np.concatenate([[0], (np.diff(times) / step).round().clip(min=1).astype(np.int64).cumsum()])
    rate_hz = places[-1] / (times[-1] - times[0])
    if np.abs(times[0] + places / rate_hz - times).max() > bin_size_s / 4:
        raise InputError("Its raw EMG is not evenly sampled. Resample it to one rate.")
    if places[-1] < len(values):
        return values, rate_hz
    filled = np.full((places[-1] + 1, values.shape[1]), np.nan, np.result_type(values, np.float32))
    filled[places] = values
    return filled, rate_hz


def _means(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The mean of the rows between each pair of bounds; NaN where there are none, or one is missing."""
    padded = np.vstack([values, np.zeros(values.shape[1])])
    sizes = np.diff(bounds)[:, None]
    return np.add.reduceat(padded, bounds)[:-1] / np.where(sizes > 0, sizes, np.nan)


def _check_clocks(trains: list[np.ndarray], spikes: np.ndarray, ends: np.ndarray, bin_size_s: float) -> None:
    times = _all_times(trains)
    first, last = times.min(), times.max()
    covered = np.mean((ends >= first) & (ends - bin_size_s <= last))
    # A handful of spikes says nothing about when the units were recorded.
    if not spikes.any() or (covered < 0.5 and len(times) >= 1000):
        raise InputError(
            f"Its spikes run from {first:g} to {last:g} s, but its EMG from {ends[0]:g} to {ends[-1]:g} s. "
            "Put both on one clock, in seconds, and cut the EMG to the time that has spikes."
        )
