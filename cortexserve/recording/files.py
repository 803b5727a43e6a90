"""Finding recordings' files, and their named arrays in .npz and Zarr."""

import importlib
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np

from cortexserve.errors import InputError
from cortexserve.files import replacing, replacing_folder

SUFFIXES = (".npz", ".nwb", ".zarr", ".mat", ".record")
KEYS = ("spikes", "emg", "muscles", "bin_size_s", "mask", "unit_ids", "outage", "decoded", "decoded_by")
FALCON_SPLIT = re.compile(r"held[-_](in|out)[-_](calib|minival|eval|oracle)", re.IGNORECASE)
CHUNK_BINS = 32_768

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fields:
    """What an NWB or MATLAB file does not say for itself.

    `emg` names the series, containers or fields with the outputs, and `muscle_names` their columns, in order.
    The rest are for MATLAB, where `muscle_names` may also name the fields that hold the names.
    """

    emg: tuple[str, ...] = ()
    kind: Literal["auto", "raw", "envelope"] = "auto"
    muscle_names: tuple[str, ...] = ()
    spikes: str | None = None
    times: str | None = None
    unit_ids: str | None = None


def import_extra(package: str, extra: str = "nwb") -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise InputError(f"This format needs {package}: run `pip install 'cortexserve[{extra}]'`.") from None


def find_recordings(paths: Iterable[Path], *, for_training: bool = False, matlab: bool = False) -> list[Path]:
    """The files given, and those at any depth in the folders given, each once.

    `for_training` leaves out FALCON's other splits where there are held-in calibration files. Labs keep all
    sorts of things in MATLAB files, so a folder's are taken only if it has no other recordings, or `matlab`.
    """
    files: dict[Path, Path] = {}
    for path in map(Path, paths):
        if not path.exists():
            raise InputError(f"There is no file or folder {path}.")
        found = list(_walk(path, set())) if _is_folder(path) else [path]
        if not matlab:
            found = [file for file in found if file.suffix.lower() != ".mat"] or found
        if not found:
            raise InputError(f"{path} holds no recordings ({', '.join(SUFFIXES)}).")
        for file in found:
            files.setdefault(file.resolve(), file)
    if not files:
        raise InputError("Give at least one recording.")
    return _held_in(list(files.values())) if for_training else list(files.values())


def _is_folder(path: Path) -> bool:
    return path.is_dir() and path.suffix.lower() != ".zarr"


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):  # unfinished writes, and the ._ files of macOS
            continue
        if not _is_folder(path):
            if path.suffix.lower() in SUFFIXES:
                yield path
        elif path.resolve() not in seen:
            yield from _walk(path, seen)


def _held_in(files: list[Path]) -> list[Path]:
    splits = [(match := FALCON_SPLIT.search(file.name.lower())) and match.groups() for file in files]
    if ("in", "calib") not in splits:
        return files
    kept = [file for file, split in zip(files, splits, strict=True) if split in (None, ("in", "calib"))]
    if left_out := len(files) - len(kept):
        logger.warning("Training takes FALCON's held-in calibration files, and leaves out %d more.", left_out)
    return kept


def unique_names(files: list[Path]) -> list[str]:
    """Each file's stem; where stems repeat, with its folder's name before it, and then a number after."""
    stems = Counter(file.stem.casefold() for file in files)
    names: dict[str, str] = {}
    for file in files:
        base = file.stem if stems[file.stem.casefold()] == 1 else f"{file.absolute().parent.name}_{file.stem}"
        name, number = base, 1
        while name.casefold() in names:
            number += 1
            name = f"{base}_{number}"
        names[name.casefold()] = name
    return list(names.values())


def read_npz(path: Path) -> dict[str, Any]:
    arrays = {}
    with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
        for key in file:
            try:
                arrays[key.lower()] = file[key] if key.lower() in KEYS else None
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                raise InputError(
                    f"{key} is a pickled array of Python objects, which is unsafe to load. "
                    "Save it as plain numbers or, for names, as np.array(names, dtype=str)."
                ) from None
    return arrays


def write_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez_compressed(file, **arrays)


def read_zarr(path: Path) -> dict[str, Any]:
    group = import_extra("zarr").open_group(path, mode="r")
    arrays = {key.lower(): value for key, value in group.attrs.items()}
    stored = dict(group.arrays())
    # Zarr reads a lost chunk as zeros, so a store that was copied in part would pass for a silent animal.
    for key, chunks in arrays.get("chunks_written", {}).items():
        if key not in stored or stored[key].nchunks_initialized != chunks:
            raise InputError(f"Part of {key} is missing. Copy the whole folder, or prepare it again.")
    return arrays | {key.lower(): one[...] if key.lower() in KEYS else None for key, one in stored.items()}


def write_zarr(path: Path, arrays: Mapping[str, Any]) -> None:
    """Arrays go into checksummed Blosc-zstd chunks, and the other values into the group's attributes."""
    zarr = import_extra("zarr")
    if path.exists() and not any((path / marker).is_file() for marker in ("zarr.json", ".zgroup")):
        raise InputError(f"{path} is not a Zarr store, so it is not replaced. Move it away.")
    with replacing_folder(path) as scratch:
        group = zarr.open_group(scratch, mode="w")
        stored = {
            key: group.create_array(
                key,
                data=array,
                chunks=(min(len(array), CHUNK_BINS), *array.shape[1:]),
                compressors=[zarr.codecs.BloscCodec(cname="zstd", clevel=5), zarr.codecs.Crc32cCodec()],
                config={"write_empty_chunks": True},
            ).nchunks
            for key, array in arrays.items()
            if isinstance(array, np.ndarray)
        }
        group.attrs.put(
            {key: arrays[key] for key in arrays if key not in stored} | {"chunks_written": stored}
        )
