"""A recording: spike counts and EMG on one time axis, read from .npz, Zarr or NWB."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cortexserve.binning import check_bin_size
from cortexserve.counts import as_counts
from cortexserve.errors import CortexServeError, InputError
from cortexserve.recording.files import (
    SUFFIXES,
    find_recordings,
    read_npz,
    read_zarr,
    unique_names,
    write_npz,
    write_zarr,
)
from cortexserve.recording.nwb import NwbOptions, read_nwb

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recording:
    """`spikes` is uint8 (bins, units); `emg` is float32 (bins, muscles), NaN where missing.

    `mask` (bins,) is true for the bins to fit and score on.
    """

    name: str
    spikes: np.ndarray
    emg: np.ndarray
    mask: np.ndarray
    muscles: tuple[str, ...]
    bin_size_s: float
    unit_ids: tuple[str, ...] | None = None

    def __len__(self) -> int:
        return len(self.spikes)

    def __getitem__(self, bins: slice) -> "Recording":
        return replace(self, spikes=self.spikes[bins], emg=self.emg[bins], mask=self.mask[bins])


def match_names(names: Sequence[str], reference: Sequence[str]) -> np.ndarray:
    """For each name in `reference`, its index in `names`, or -1. Letter case and outer spaces are ignored."""
    positions = _positions(names)
    return np.array([positions.get(key, -1) for key in _positions(reference)], dtype=np.intp)


def read_recording(
    path: Path, *, bin_size_s: float | None = None, nwb: NwbOptions | None = None
) -> Recording:
    """Read and check one file. NWB is binned at `bin_size_s`; the other formats must have it already."""
    path = Path(path)
    if bin_size_s is not None:
        check_bin_size(bin_size_s)
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path} is not a recording: give a file that ends in {', '.join(SUFFIXES)}.")
    try:
        if suffix == ".nwb":
            arrays = read_nwb(path, nwb or NwbOptions(), bin_size_s)
        else:
            arrays = read_npz(path) if suffix == ".npz" else read_zarr(path)
        recording = _checked(path.stem, arrays)
    except CortexServeError as error:
        raise type(error)(f"{path}: {error}") from None
    except Exception as error:  # zip, zlib, HDF5 and Blosc each fail in their own ways on damaged bytes
        raise InputError(
            f"{path} cannot be read as {suffix}. If it is cut short or damaged, copy or download it again "
            f"({type(error).__name__}: {str(error.args[-1] if error.args else '')[:160]})."
        ) from error
    if bin_size_s is not None and not _same_bins(recording.bin_size_s, bin_size_s):
        raise InputError(
            f"{path} has bins of {recording.bin_size_s:g} s, not {bin_size_s:g} s. "
            "Only NWB files hold the spike times to bin again."
        )
    return recording


def read_recordings(
    paths: Iterable[Path],
    *,
    for_training: bool = False,
    bin_size_s: float | None = None,
    nwb: NwbOptions | None = None,
    muscles: Sequence[str] = (),
    progress: Callable[[list[Path]], Iterable[Path]] = iter,
) -> list[Recording]:
    """Read files and folders of files, with unique names, and units and muscles in the order of the first.

    A unit that a recording lacks is silent in it. `muscles` keeps only those, in that order.
    `for_training` takes only the held-in calibration files of a FALCON dandiset.
    """
    read: dict[Path, Recording] = {}
    for file in progress(find_recordings(paths, for_training=for_training)):
        recording = read_recording(file, bin_size_s=bin_size_s, nwb=nwb)
        if muscles:
            recording = _with_muscles(recording, tuple(muscles))
        if original := next((path for path, other in read.items() if _is_copy(recording, other)), None):
            logger.warning("%s is a copy of %s, and is left out.", file, original)
        else:
            read[file] = recording
    names = unique_names(list(read))
    return _aligned([replace(one, name=name) for one, name in zip(read.values(), names, strict=True)])


def write_recording(path: Path, recording: Recording, *, overwrite: bool = False) -> None:
    """Write .npz or Blosc-zstd .zarr, by the suffix. The file appears whole or not at all."""
    path = Path(path)
    writer = {".npz": write_npz, ".zarr": write_zarr}.get(path.suffix.lower())
    if writer is None:
        raise InputError(f"The name of {path} must end in .npz or .zarr.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists already. Choose another name, or remove it.")
    fields = vars(_checked(recording.name, vars(recording)))
    writer(path, {key: value for key, value in fields.items() if key != "name" and value is not None})


def _positions(names: Sequence[str]) -> dict[str, int]:
    positions: dict[str, int] = {}
    for position, name in enumerate(names):
        if positions.setdefault(str(name).strip().casefold(), position) != position:
            raise InputError(f"The name {str(name)[:64]!r} occurs twice, letter case aside: rename one.")
    return positions


def _checked(name: str, arrays: Mapping[str, Any]) -> Recording:
    if absent := [key for key in ("spikes", "emg", "muscles", "bin_size_s") if arrays.get(key) is None]:
        raise InputError(f"A recording needs {', '.join(absent)}; this holds {_listed(arrays) or 'nothing'}.")
    spikes, emg = np.asarray(arrays["spikes"]), _emg(arrays["emg"])
    if spikes.ndim != 2 or spikes.size == 0:
        raise InputError(f"spikes is shaped {spikes.shape}, but must be bins × units.")
    if len(spikes) != len(emg):
        turned = spikes.shape[1] in emg.shape or len(spikes) == emg.shape[1]
        raise InputError(
            f"spikes is shaped {spikes.shape} and emg {emg.shape}, but both need one row per bin. "
            + ("Transpose them so that time comes first." if turned else "Cut them to one time axis.")
        )
    ids = arrays.get("unit_ids")
    return Recording(
        name=name,
        spikes=np.ascontiguousarray(as_counts(spikes)),
        emg=emg,
        mask=_mask(arrays.get("mask"), len(spikes)),
        muscles=_names(arrays["muscles"], "muscles", "emg", emg.shape),
        bin_size_s=_bin_size(arrays["bin_size_s"]),
        unit_ids=None if ids is None else _names(ids, "unit_ids", "spikes", spikes.shape),
    )


def _emg(values: Any) -> np.ndarray:
    emg = np.asarray(values)
    if emg.ndim not in (1, 2) or emg.size == 0 or emg.dtype.kind not in "iuf":
        raise InputError(f"emg must hold numbers, shaped bins × muscles, not {emg.dtype} shaped {emg.shape}.")
    with np.errstate(over="ignore"):
        emg = np.ascontiguousarray(emg.reshape(len(emg), -1), np.float32)
    if np.isinf(emg).any():
        row, muscle = np.argwhere(np.isinf(emg))[0]
        raise InputError(f"The EMG of muscle {muscle} in bin {row} is infinite. Mark missing EMG with NaN.")
    return emg


def _mask(values: Any, bins: int) -> np.ndarray:
    mask = np.ones(bins, bool) if values is None else np.ravel(values)
    if len(mask) != bins or mask.dtype.kind not in "biuf" or ((mask != 0) & (mask != 1)).any():
        raise InputError(f"mask must hold one true or false for each of the {bins} bins.")
    return mask.astype(bool)


def _names(values: Any, key: str, of: str, shape: tuple[int, ...]) -> tuple[str, ...]:
    names = tuple(map(_text, np.ravel(values).tolist()))
    if len(names) != shape[1]:
        remedy = f"Transpose {of}." if len(names) == shape[0] else "Give one name per column."
        raise InputError(f"{key} has {len(names)} names, but {of} has {shape[1]} columns. {remedy}")
    if not all(names):
        raise InputError(f"{key} holds an empty name. Name every column of {of}.")
    _positions(names)
    return names


def _text(name: object) -> str:
    if isinstance(name, float) and name.is_integer():  # MATLAB keeps channel numbers as doubles
        name = int(name)
    return (name.decode(errors="replace") if isinstance(name, bytes) else str(name)).strip()


def _bin_size(value: Any) -> float:
    values = np.ravel(value)
    if len(values) != 1 or values.dtype.kind not in "iuf":
        raise InputError("bin_size_s must be one number of seconds, such as 0.02.")
    bin_size_s = float(str(values[0]))  # by way of its digits, a float32 0.02 becomes 0.02
    check_bin_size(bin_size_s)
    return bin_size_s


def _same_bins(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-3)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(list(names)[:20])


def _is_copy(one: Recording, other: Recording) -> bool:
    """Whether these are one recording twice, such as an NWB file and the Zarr made from it."""
    return (
        one.name == other.name
        and np.array_equal(one.spikes, other.spikes)
        and np.array_equal(one.emg, other.emg, equal_nan=True)
    )


def _with_muscles(recording: Recording, muscles: tuple[str, ...]) -> Recording:
    columns = match_names(recording.muscles, muscles)
    if absent := [name for name, column in zip(muscles, columns, strict=True) if column < 0]:
        raise InputError(
            f"{recording.name} lacks the muscles {_listed(absent)}; it has {_listed(recording.muscles)}. "
            "Keep those that all recordings share with `python -m training.prepare --muscles`."
        )
    return replace(recording, emg=recording.emg.take(columns, axis=1), muscles=muscles)


def _aligned(recordings: list[Recording]) -> list[Recording]:
    first = recordings[0]
    for other in recordings[1:]:
        if not _same_bins(other.bin_size_s, first.bin_size_s):
            raise InputError(
                f"{other.name} has bins of {other.bin_size_s:g} s and {first.name} of "
                f"{first.bin_size_s:g} s. Use recordings with one bin size."
            )
        _with_muscles(first[:0], other.muscles)  # a muscle that only a later recording has is refused too
    matched = [replace(_with_muscles(one, first.muscles), bin_size_s=first.bin_size_s) for one in recordings]

    reference = next((one for one in matched if one.unit_ids), first)
    for other in matched:
        _check_units(other, reference)
    if reference.unit_ids is None:
        return matched
    every: dict[str, str] = {}
    for unit in (unit for one in matched for unit in one.unit_ids or ()):
        every.setdefault(unit.casefold(), unit)
    return [_with_units(one, one.unit_ids or reference.unit_ids, tuple(every.values())) for one in matched]


def _check_units(one: Recording, reference: Recording) -> None:
    units, expected = one.spikes.shape[1], reference.spikes.shape[1]
    # Ids that count up from 0 are NWB's default, and do not say which units a shorter table has lost.
    numbered = all(it.unit_ids == tuple(map(str, range(it.spikes.shape[1]))) for it in (one, reference))
    if one.unit_ids is None or reference.unit_ids is None or numbered:
        if units != expected:
            raise InputError(
                f"{one.name} has {units} units and {reference.name} {expected}, with no ids beyond their row "
                "numbers to match them by. Give both lasting unit ids, such as channel names."
            )
    elif 2 * (shared := (match_names(one.unit_ids, reference.unit_ids) >= 0).sum()) < max(units, expected):
        raise InputError(
            f"{one.name} ({units} units) and {reference.name} ({expected}) share only {shared} unit ids. "
            "Use recordings of one implant, with the same id for a channel on every day."
        )


def _with_units(recording: Recording, own: tuple[str, ...], every: tuple[str, ...]) -> Recording:
    columns = match_names(own, every)
    spikes = recording.spikes.take(columns, axis=1)
    if absent := [unit for unit, column in zip(every, columns, strict=True) if column < 0]:
        logger.warning("%s lacks the units %s, which count as silent.", recording.name, _listed(absent))
        spikes[:, columns < 0] = 0
    return replace(recording, spikes=spikes, unit_ids=every)
