"""Spike counts, EMG and mask from an NWB file, in FALCON's layout or another lab's."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from cortexserve.binning import bin_spikes, bin_spikes_at, check_bin_size, check_size, whole_bins
from cortexserve.envelope import MIN_RATE_HZ, bin_with_emg
from cortexserve.errors import InputError
from cortexserve.recording.files import import_extra

FALCON_EMG = "preprocessed_emg"
DEFAULT_BIN_SIZE_S = 0.02
NAME_COLUMNS = ("muscle", "label", "channel_name", "location")
JITTER = 0.003
PAUSE = 1.5  # a step this many times the usual one is a pause in the recording


@dataclass(frozen=True)
class NwbOptions:
    """What an NWB file does not say for itself.

    `emg` names the series, or containers of series; `muscle_names` names their columns, in order.
    """

    emg: tuple[str, ...] = ()
    kind: Literal["auto", "raw", "envelope"] = "auto"
    muscle_names: tuple[str, ...] = ()


def read_nwb(path: Path, options: NwbOptions, bin_size_s: float | None) -> dict[str, Any]:
    """The arrays of a recording. Without `bin_size_s`, an envelope keeps its bins and raw EMG gets 20 ms."""
    pynwb = import_extra("pynwb")
    with pynwb.NWBHDF5IO(path, "r") as io:
        with warnings.catch_warnings(action="ignore"):  # what matters here is checked below
            file = io.read()
        unit_ids, trains = _units(file)
        series = _find_emg(file, options.emg)
        times = _shared_times(series)
        check_size(len(times), sum(_width(one) for one in series))
        values = np.column_stack([_values(one) for one in series])
        spikes, emg, ends, bin_size_s = _bin(trains, values, times, options.kind, bin_size_s)
        _check_clocks(trains, spikes, ends, bin_size_s)
        return {
            "spikes": spikes,
            "emg": emg,
            "mask": _mask(file, times, ends, bin_size_s),
            "muscles": options.muscle_names or [name for one in series for name in _muscles(one)],
            "bin_size_s": bin_size_s,
            "unit_ids": unit_ids,
        }


def _units(file: Any) -> tuple[np.ndarray, list[np.ndarray]]:
    if file.units is None or len(file.units) == 0:
        raise InputError("It has no units table, or an empty one. Add each unit's spike times.")
    if "spike_times" not in file.units.colnames:
        raise InputError("Its units table has no spike_times column. Add each unit's spike times.")
    index = file.units["spike_times"]
    return file.units.id.data[:], np.split(index.target.data[:], index.data[:-1].astype(np.int64))


def _containers(file: Any) -> Iterator[tuple[str, list[Any]]]:
    """The path of each series, and of each container of series, with the series that it stands for."""

    def visit(path: str, item: Any) -> Iterator[tuple[str, list[Any]]]:
        if hasattr(item, "get_timestamps"):
            yield path, [item]
            return
        inner = [found for child in item.children for found in visit(f"{path}/{child.name}", child)]
        if direct := [child for child in item.children if hasattr(child, "get_timestamps")]:
            yield path, sorted(direct, key=lambda series: series.name)
        yield from inner

    for group in ("acquisition", "processing"):
        for name, item in getattr(file, group).items():
            yield from visit(f"{group}/{name}", item)


def _find_emg(file: Any, names: tuple[str, ...]) -> list[Any]:
    found = dict(_containers(file))

    def named(name: str) -> list[str]:
        return [path for path in found if f"/{path}".casefold().endswith(f"/{name.strip('/')}".casefold())]

    def outermost(paths: list[str]) -> list[str]:
        return [path for path in paths if not any(path.startswith(f"{other}/") for other in paths)]

    likely = named(FALCON_EMG) or outermost([p for p in found if "emg" in p.rpartition("/")[2].casefold()])
    series = []
    for name, paths in [(name, outermost(named(name))) for name in names] or [("EMG", likely)]:
        if len(paths) > 1:
            raise InputError(f"{name} could be any of {', '.join(paths)}. Choose with `prepare --emg`.")
        if not paths:
            held = ", ".join(outermost(list(found))[:20])
            remedy = f"Choose from {held} with `prepare --emg`." if held else "It holds no time series."
            raise InputError(f"It has no {name} series. {remedy}")
        series += found[paths[0]]
    return series


def _times(series: Any) -> np.ndarray:
    shape = series.data.shape
    if len(shape) not in (1, 2) or shape[0] < 2 or shape[0] < _width(series):
        raise InputError(f"{series.name} is shaped {shape}, but must be samples × channels, with time first.")
    if series.timestamps is None:
        if not 0 < series.rate < np.inf:
            raise InputError(f"{series.name} has a rate of {series.rate}. Store its rate in hertz.")
        # Rounded, so that a spike at 0.3 s is on the edge that 0.1 + 0.2 makes, and not before it.
        return (series.starting_time + np.arange(shape[0]) / float(series.rate)).round(9)
    times = np.asarray(series.timestamps[:], np.float64)
    if len(times) != shape[0]:
        raise InputError(f"{series.name} has {shape[0]} samples but {len(times)} timestamps: one each.")
    if not np.isfinite(times).all() or (np.diff(times) <= 0).any():
        raise InputError(f"The timestamps of {series.name} must be finite and rise, with no repeats.")
    return times


def _shared_times(series: list[Any]) -> np.ndarray:
    times = _times(series[0])
    for other in series[1:]:
        if not _same_times(_times(other), times):
            raise InputError(
                f"{other.name} and {series[0].name} are not on one time axis. "
                "Name series that are with `prepare --emg`."
            )
    return times


def _same_times(one: np.ndarray, other: np.ndarray) -> bool:
    return len(one) == len(other) and np.abs(one - other).max() < 0.25 * (one[1] - one[0])


def _width(series: Any) -> int:
    return int(np.prod(series.data.shape[1:]))


def _values(series: Any) -> np.ndarray:
    if series.data.dtype.kind not in "iuf":
        raise InputError(f"{series.name} does not hold numbers. Name the EMG with `prepare --emg`.")
    return series.get_data_in_units()


def _muscles(series: Any) -> list[str]:
    if series.data.ndim == 1:
        return [series.name]
    candidates = []
    if (region := getattr(series, "electrodes", None)) is not None:
        columns = [region.table[name].data[:] for name in NAME_COLUMNS if name in region.table.colnames]
        candidates += [[column[row] for row in region.data[:]] for column in columns]
    if listed := re.search(r"columns=\[(.*?)\]", series.comments):
        candidates.append([name.strip(" '\"") for name in listed[1].split(",")])
    width = _width(series)
    numbered = [f"{series.name}_{column}" for column in range(width)] if width > 1 else [series.name]
    return next((names for names in candidates if len(set(names)) == len(names) == width), numbered)


def _bin(
    trains: list[np.ndarray], values: np.ndarray, times: np.ndarray, kind: str, bin_size_s: float | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Counts, envelope, the end of each bin, and the bin size."""
    step = _step(times)
    fast = step <= 1 / MIN_RATE_HZ
    bin_size_s = bin_size_s or (DEFAULT_BIN_SIZE_S if fast else _nominal(step))
    check_bin_size(bin_size_s)
    if kind == "auto" and fast and _is_smooth(values, step):
        raise InputError(
            f"Its EMG has {1 / step:g} samples a second, like raw EMG, but is smooth, like an envelope. "
            "Say which with `prepare --emg-kind raw` or `--emg-kind envelope`."
        )
    if kind == "raw" or (kind == "auto" and fast):
        raw, rate_hz = _evenly_sampled(values, times, step, bin_size_s)
        spikes, emg = bin_with_emg(trains, raw, rate_hz, bin_size_s, start_s=times[0])
        return spikes, emg, times[0] + np.arange(len(emg)) * bin_size_s, bin_size_s
    if np.isclose(bin_size_s, step, rtol=JITTER):
        return bin_spikes_at(trains, times, bin_size_s), values, times, bin_size_s
    if bin_size_s < step:
        raise InputError(f"Its envelope has one value per {step:g} s, so bins cannot be shorter than that.")
    start, duration = times[0] - step, times[-1] - times[0] + step
    spikes = bin_spikes(trains, bin_size_s, duration, start_s=start)
    edges = start + np.arange(whole_bins(duration, bin_size_s) + 1) * bin_size_s
    return spikes, _means(values, times.searchsorted(edges + step / 2)), edges[1:], bin_size_s


def _step(times: np.ndarray) -> float:
    """The usual time between samples, pauses aside."""
    steps = np.diff(times)
    usual = np.quantile(steps, 0.5, method="lower")
    return float(steps[(steps > usual / PAUSE) & (steps < usual * PAUSE)].mean())


def _nominal(step: float) -> float:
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
    times = np.concatenate(trains)
    if len(times) == 0:
        raise InputError("None of its units has any spike times. Add them to the units table.")
    first, last = times.min(), times.max()
    covered = np.mean((ends >= first) & (ends - bin_size_s <= last))
    # A handful of spikes says nothing about when the units were recorded.
    if not spikes.any() or (covered < 0.5 and len(times) >= 1000):
        raise InputError(
            f"Its spikes run from {first:g} to {last:g} s, but its EMG from {ends[0]:g} to {ends[-1]:g} s. "
            "Put both on one clock, in seconds, and cut the EMG to the time that has spikes."
        )


def _mask(file: Any, times: np.ndarray, ends: np.ndarray, bin_size_s: float) -> np.ndarray:
    mask = np.ones(len(ends), bool)
    if (series := file.acquisition.get("eval_mask")) is not None:
        marks, marked = series.data[:].astype(bool).ravel(), _times(series)
        if not (_same_times(marked, times) or _same_times(marked, ends)):
            raise InputError(
                f"Its eval_mask ({len(marked)} values from {marked[0]:g} s) is not on the time axis of its "
                f"EMG ({len(times)} values from {times[0]:g} s). Give it one value per sample or per bin."
            )
        halfway = (marked[1:] + marked[:-1]) / 2
        mask = marks[halfway.searchsorted(ends)]
    elif (invalid := file.invalid_times) is not None:
        for start, stop in zip(invalid["start_time"].data[:], invalid["stop_time"].data[:], strict=True):
            mask[ends.searchsorted(start + 1e-6) : ends.searchsorted(stop + bin_size_s - 1e-6)] = False
    return mask
