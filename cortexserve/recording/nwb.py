"""Spike counts, EMG and mask from an NWB file, in FALCON's layout or another lab's."""

import logging
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cortexserve.binning import check_size
from cortexserve.errors import InputError
from cortexserve.recording.files import Fields, import_extra
from cortexserve.recording.outages import without_units
from cortexserve.recording.timing import Binned, bin_alone, bin_beside

FALCON_EMG = "preprocessed_emg"
NAME_COLUMNS = ("muscle", "label", "channel_name", "location")
EDGE_S = 1e-6  # a span that ends this near a bin's edge ends on it

logger = logging.getLogger(__name__)


def read_nwb(path: Path, fields: Fields, bin_size_s: float | None) -> dict[str, Any]:
    """The arrays of a recording. Without `bin_size_s`, an envelope keeps its bins and the rest get 20 ms."""
    pynwb = import_extra("pynwb")
    with pynwb.NWBHDF5IO(path, "r") as io:
        with warnings.catch_warnings(action="ignore"):  # what matters here is checked below
            file = io.read()
        unit_ids, trains = _units(file)
        if series := _find_emg(file, fields.emg, path):
            times = _shared_times(series)
            check_size(len(times), sum(_width(one) for one in series))
            values = np.column_stack([_values(one) for one in series])
            binned = bin_beside(trains, values, times, fields.kind, bin_size_s)
            mask = _eval_mask(file, times, binned.ends)
        else:
            binned, mask = bin_alone(trains, bin_size_s), None
        outage = without_units(binned.spikes, _unobserved(file, binned), path)
        if mask is None and (invalid := file.invalid_times) is not None:
            outage |= _touched(invalid["start_time"].data[:], invalid["stop_time"].data[:], binned)
        muscles = fields.muscle_names or [name for one in series for name in _muscles(one)]
    return {**binned._asdict(), "mask": mask, "outage": outage, "muscles": muscles, "unit_ids": unit_ids}


def _units(file: Any) -> tuple[np.ndarray, list[np.ndarray]]:
    if file.units is None or len(file.units) == 0:
        raise InputError("It has no units table, or an empty one. Add each unit's spike times.")
    if "spike_times" not in file.units.colnames:
        raise InputError("Its units table has no spike_times column. Add each unit's spike times.")
    index = file.units["spike_times"]
    return file.units.id.data[:], np.split(index.target.data[:], index.data[:-1].astype(np.int64))


def _containers(path: str, item: Any) -> Iterator[tuple[str, list[Any]]]:
    """The path of each series, and of each container of series, with the series that it stands for."""
    if hasattr(item, "get_timestamps"):
        yield path, [item]
        return
    if direct := [child for child in item.children if hasattr(child, "get_timestamps")]:
        yield path, sorted(direct, key=lambda series: series.name)
    for child in item.children:
        yield from _containers(f"{path}/{child.name}", child)


def _find_emg(file: Any, names: tuple[str, ...], source: Path) -> list[Any]:
    found: dict[str, list[Any]] = {}
    for group in ("acquisition", "processing"):
        for name, item in getattr(file, group).items():
            found.update(_containers(f"{group}/{name}", item))

    def named(name: str) -> list[str]:
        return [path for path in found if f"/{path}".casefold().endswith(f"/{name.strip('/')}".casefold())]

    def outermost(paths: list[str]) -> list[str]:
        return [path for path in paths if not any(path.startswith(f"{other}/") for other in paths)]

    likely = named(FALCON_EMG) or outermost([p for p in found if "emg" in p.rpartition("/")[2].casefold()])
    held = ", ".join(outermost(list(found))[:20])
    remedy = f"Choose from {held} with `prepare --emg`." if held else "It holds no time series."
    if not (names or likely):
        logger.warning("%s has no EMG series, so only its spikes are read. %s", source, remedy)
        return []
    series = []
    for name, paths in [(name, outermost(named(name))) for name in names] or [("EMG", likely)]:
        if len(paths) > 1:
            raise InputError(f"{name} could be any of {', '.join(paths)}. Choose with `prepare --emg`.")
        if not paths:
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


def _eval_mask(file: Any, times: np.ndarray, ends: np.ndarray) -> np.ndarray | None:
    if (series := file.acquisition.get("eval_mask")) is None:
        return None
    marks, marked = series.data[:].astype(bool).ravel(), _times(series)
    if not (_same_times(marked, times) or _same_times(marked, ends)):
        raise InputError(
            f"Its eval_mask ({len(marked)} values from {marked[0]:g} s) is not on the time axis of its "
            f"EMG ({len(times)} values from {times[0]:g} s). Give it one value per sample or per bin."
        )
    halfway = (marked[1:] + marked[:-1]) / 2
    return marks[halfway.searchsorted(ends)]


def _unobserved(file: Any, binned: Binned) -> dict[int, np.ndarray]:
    """For each unit that states its `obs_intervals`, the bins that do not lie wholly in them."""
    if "obs_intervals" not in file.units.colnames:
        return {}
    index, found = file.units["obs_intervals"], {}
    for unit, spans in enumerate(np.split(index.target.data[:], index.data[:-1].astype(np.int64))):
        if len(spans):
            starts, stops = spans[spans[:, 0].argsort()].T
            since, until = np.r_[-np.inf, np.fmax.accumulate(stops)], np.r_[starts, np.inf]
            real = until - since > EDGE_S
            found[unit] = _touched(since[real], until[real], binned)
    return found


def _touched(starts: np.ndarray, stops: np.ndarray, binned: Binned) -> np.ndarray:
    """The bins that overlap any of these spans of time."""
    changes = np.zeros(len(binned.ends) + 1, np.int32)
    np.add.at(changes, binned.ends.searchsorted(starts + EDGE_S), 1)
    np.add.at(changes, binned.ends.searchsorted(stops + binned.bin_size_s - EDGE_S), -1)
    return changes.cumsum()[:-1] > 0
