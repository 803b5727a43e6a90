"""Spike counts and outputs from the fields of a MATLAB file, of any version."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cortexserve.binning import bin_spikes_at, check_bin_size
from cortexserve.counts import as_counts, spikes_per_value
from cortexserve.envelope import MIN_RATE_HZ
from cortexserve.errors import InputError
from cortexserve.recording.arrays import same_bins
from cortexserve.recording.files import Fields
from cortexserve.recording.structs import cells_of, find, matches, read_fields, rows_of, with_choices
from cortexserve.recording.timing import (
    DEFAULT_BIN_SIZE_S,
    Binned,
    bin_alone,
    bin_beside,
    nominal,
    usual_step,
)

# No array fires faster than this on average, even in threshold crossings.
FASTEST_HZ = 300

logger = logging.getLogger(__name__)


def read_matlab(path: Path, fields: Fields, bin_size_s: float | None) -> dict[str, Any]:
    """The arrays of a recording. Fields that have the names of a recording's arrays need not be named."""
    held = read_fields(path)

    source = find(held, fields.spikes) if fields.spikes else next(iter(matches(held, "spikes")), None)
    if source is None:
        raise with_choices(held, "Name its fields for `python -m training.prepare`, with --spikes first.")
    struct = source.rpartition(".")[0]
    beside = {
        name.casefold(): at for at in held for holder, _, name in [at.rpartition(".")] if holder == struct
    }

    def chosen(name: str | None, *usual: str) -> str | None:
        name = name or next((beside[key] for key in usual if key in beside), None)
        return find(held, name) if name else None

    outputs = [found for name in fields.emg or [None] if (found := chosen(name, "emg"))]
    if not outputs:
        logger.warning("%s: only its spikes are read. Name its outputs with `prepare --emg`.", path)
    clock, ids, mask = chosen(fields.times, "times", "bin_size_s"), chosen(fields.unit_ids, "unit_ids"), None
    signals = [rows_of(held, name) for name in outputs]
    spikes, outage = held[source], None
    if isinstance(spikes, list) and all(train.ndim < 2 for train in spikes):
        trains = [np.atleast_1d(train).astype(float) for train in spikes]
        if signals:
            times, _ = _times(held, clock, len(signals[0]), None)
            binned = bin_beside(trains, _beside(signals, outputs, len(times)), times, fields.kind, bin_size_s)
        else:
            binned = bin_alone(trains, bin_size_s)
    else:
        values = rows_of(held, source)
        times, step = _times(held, clock, len(values), bin_size_s)
        emg, outage = _beside(signals, outputs, len(values)), np.isnan(values).all(axis=1)
        binned = Binned(_counts(values, step, source), emg, times, step)
        if (marks := chosen(None, "mask")) and np.size(held[marks]) != values.shape[1]:  # not one of channels
            mask = held[marks]
        usable = step if step > 1 / MIN_RATE_HZ else DEFAULT_BIN_SIZE_S  # a raster may be as fast as raw EMG
        if fields.kind == "raw" or not same_bins(step, bin_size_s or usable):
            binned, mask, outage = _rebinned(binned, mask, outage, fields.kind, bin_size_s)
    return {
        **binned._asdict(),
        "mask": mask,
        "outage": outage,
        "muscles": _muscles(held, fields.muscle_names, outputs, signals),
        "unit_ids": None if ids is None else _ids(np.asarray(held[ids])),
    }


def _times(
    held: Mapping[str, Any], path: str | None, rows: int, step: float | None
) -> tuple[np.ndarray, float]:
    """The time of each row and the usual step, from times, or from one number that is the step."""
    times = np.empty(0) if path is None else np.hstack(cells_of(held[path])).ravel()
    if times.dtype.kind == "U":
        raise InputError(f"{path} holds text, not times in seconds.")
    if len(times) and (times == times[0]).all():  # the bin size, once or for each trial
        times, step = times[:0], float(str(times[0]))
    if len(times):
        times = times.astype(float)
        if len(times) != rows:
            raise InputError(f"{path} has {len(times):,} times for {rows:,} rows. Give one for each.")
        if not np.isfinite(times).all() or (np.diff(times) <= 0).any():
            raise InputError(f"The times in {path} must be finite and rise. Or give --bin-size instead.")
        step = nominal(usual_step(times))
    elif step is None:
        raise with_choices(held, "It does not say how long a row lasts: name the times with --times.")
    if path and step >= 1:
        raise InputError(f"The rows of {path} are {step:g} apart. Give seconds, not milliseconds or numbers.")
    check_bin_size(step)
    even = (times[0] if len(times) else step) + np.arange(rows) * step
    # Single precision makes even times jitter.
    return even if not len(times) or np.abs(times - even).max() < step / 4 else times, step


def _beside(signals: list[np.ndarray], paths: list[str], rows: int) -> np.ndarray:
    for path, signal in zip(paths, signals, strict=True):
        if len(signal) != rows:
            raise InputError(f"{path} has {len(signal):,} rows, not {rows:,}. Give fields of one length.")
    return np.column_stack([np.empty((rows, 0), np.float32), *signals])


def _counts(values: np.ndarray, step: float, path: str) -> np.ndarray:
    """From counts or rates. A unit that is NaN throughout is silent, and so is a row."""
    missing = np.isnan(values)
    if (partly := missing[~missing.all(axis=1)].any(axis=0) & ~missing.all(axis=0)).any():
        raise InputError(f"Column {partly.argmax() + 1} of {path} has NaN where others have values.")
    values = np.where(missing, 0, values)
    counts = (values * spikes_per_value(values, step, path)).round()
    if (mean_hz := counts.mean() / step) > FASTEST_HZ:
        raise InputError(
            f"As counts, {path} has its units fire {mean_hz:.0f} times a second. If it holds rates that were "
            "smoothed and rounded, give the counts that it was made from."
        )
    return counts


def _rebinned(
    binned: Binned, mask: Any, outage: np.ndarray, kind: str, bin_size_s: float | None
) -> tuple[Binned, np.ndarray | None, np.ndarray]:
    """In longer bins, each of which is masked or lost if any of its rows is."""
    counts, emg, times, step = binned
    factor = (bin_size_s or DEFAULT_BIN_SIZE_S) / step
    if round(factor) < 1 or not same_bins(factor, round(factor)):
        raise InputError(f"Its counts are in bins of {step:g} s, so --bin-size must be a multiple of that.")
    trains = [np.repeat(times - step / 2, column) for column in as_counts(counts).T]
    binned = bin_beside(trains, emg, times, kind if emg.size else "envelope", round(factor) * step)

    def any_of(marks: np.ndarray) -> np.ndarray:
        return bin_spikes_at([times[marks] - step / 2], binned.ends, binned.bin_size_s)[:, 0] > 0

    return binned, None if mask is None else ~any_of(np.ravel(mask) == 0), any_of(outage)


def _muscles(
    held: Mapping[str, Any], names: tuple[str, ...], paths: list[str], signals: list[np.ndarray]
) -> list[str]:
    """`names` are fields of text, or else the names themselves."""

    def texts(name: str) -> list[str]:
        found = [held[path] for path in matches(held, name)]
        is_text = found and isinstance(found[0], np.ndarray) and found[0].dtype.kind == "U"
        return found[0].ravel().tolist() if is_text else []

    width = sum(signal.shape[1] for signal in signals)
    if len(names) < width:  # too few to be the names, so a slip in a field's name gets the list of fields
        for name in names[: len(paths)]:
            find(held, name)
    if given := [text for name in names for text in texts(name) or [name]] or (paths and texts("muscles")):
        return given
    stems = [path.rpartition(".")[2] for path in paths]
    return [
        f"{stem}_{column}" if signal.shape[1] > 1 else stem
        for stem, signal in zip(stems, signals, strict=True)
        for column in range(signal.shape[1])
    ]


def _ids(values: np.ndarray) -> Any:
    """A table of numbers, such as channel and unit, gives one id a row."""
    if values.ndim == 2 and values.dtype.kind != "U":
        return ["_".join(f"{number:g}" for number in row) for row in values]
    return values
