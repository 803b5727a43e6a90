"""Reading and writing recordings, in whichever format their names say."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cortexserve.binning import check_bin_size
from cortexserve.errors import CortexServeError, InputError
from cortexserve.recording.alignment import aligned
from cortexserve.recording.arrays import Recording, checked, same_bins
from cortexserve.recording.files import (
    SUFFIXES,
    Fields,
    find_recordings,
    read_npz,
    read_zarr,
    unique_names,
    write_npz,
    write_zarr,
)
from cortexserve.recording.matlab import read_matlab
from cortexserve.recording.nwb import read_nwb
from cortexserve.recording.outages import with_stops

logger = logging.getLogger(__name__)


def read_recording(path: Path, *, bin_size_s: float | None = None, fields: Fields | None = None) -> Recording:
    """Read and check one file. NWB and MATLAB are binned at `bin_size_s`; the others must have it."""
    path = Path(path)
    if bin_size_s is not None:
        check_bin_size(bin_size_s)
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path} is not a recording: give a file that ends in {', '.join(SUFFIXES)}.")
    try:
        if suffix in (".nwb", ".mat"):
            arrays = (read_nwb if suffix == ".nwb" else read_matlab)(path, fields or Fields(), bin_size_s)
        elif suffix == ".record":
            from cortexserve.recording.record.reading import recording_arrays

            arrays = recording_arrays(path)
        else:
            arrays = read_npz(path) if suffix == ".npz" else read_zarr(path)
        recording = with_stops(checked(path.stem, arrays), path)
    except CortexServeError as error:
        raise error.within(str(path)) from None
    except Exception as error:  # zip, zlib, HDF5 and Blosc each fail in their own ways on damaged bytes
        raise InputError(
            f"{path} cannot be read as {suffix}. If it is cut short or damaged, copy or download it again "
            f"({type(error).__name__}: {str(error.args[-1] if error.args else '')[:160]})."
        ) from error
    if bin_size_s is not None and not same_bins(recording.bin_size_s, bin_size_s):
        raise InputError(
            f"{path} has bins of {recording.bin_size_s:g} s, not {bin_size_s:g} s. "
            "Only NWB and MATLAB files can be binned again."
        )
    return recording


def read_recordings(
    paths: Iterable[Path],
    *,
    for_training: bool = False,
    bin_size_s: float | None = None,
    fields: Fields | None = None,
    muscles: Sequence[str] = (),
    progress: Callable[[list[Path]], Iterable[Path]] = iter,
) -> list[Recording]:
    """Read files and folders of files, with unique names, and units and muscles in the order of the first.

    A unit that a recording lacks is silent in it, and a muscle missing. `muscles` keeps only those, in that
    order. `for_training` takes only the held-in calibration files of a FALCON dandiset.
    """
    files = find_recordings(paths, for_training=for_training, matlab=bool(fields and fields.spikes))
    read: dict[Path, Recording] = {}
    for file in progress(files):
        try:
            read[file] = read_recording(file, bin_size_s=bin_size_s, fields=fields)
        except InputError as error:  # A full disk leaves empty records, which must not spoil their folder.
            if error.code != "empty_record" or (file == files[-1] and not read):
                raise
            logger.warning("%s", error)
    kept: dict[Path, Recording] = {}
    for file, recording in zip(read, aligned(_named(list(read), read.values()), muscles), strict=True):
        if original := next((path for path, other in kept.items() if _is_copy(recording, other)), None):
            logger.warning("%s is a copy of %s, and is left out.", file, original)
        else:
            kept[file] = recording
    return _named(list(kept), kept.values())


def write_recording(path: Path, recording: Recording, *, overwrite: bool = False) -> None:
    """Write .npz or Blosc-zstd .zarr, by the suffix. The file appears whole or not at all."""
    path = Path(path)
    writer = {".npz": write_npz, ".zarr": write_zarr}.get(path.suffix.lower())
    if writer is None:
        raise InputError(f"The name of {path} must end in .npz or .zarr.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists already. Choose another name, or remove it.")
    fields = vars(checked(recording.name, vars(recording)))
    absent = ("name",) if recording.muscles else ("name", "emg", "muscles")
    writer(path, {key: value for key, value in fields.items() if key not in absent and value is not None})


def _named(files: list[Path], recordings: Iterable[Recording]) -> list[Recording]:
    return [replace(one, name=name) for one, name in zip(recordings, unique_names(files), strict=True)]


def _is_copy(one: Recording, other: Recording) -> bool:
    """Whether these are one recording twice, such as an NWB file and the Zarr made from it."""
    return np.array_equal(one.spikes, other.spikes) and np.array_equal(one.emg, other.emg, equal_nan=True)
