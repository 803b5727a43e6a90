"""A recording: spike counts and EMG on one time axis."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cortexserve.errors import InputError
from cortexserve.files import replacing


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


def read_recording(path: Path) -> Recording:
    with np.load(path) as file:
        spikes = file["spikes"].astype(np.uint8)
        return Recording(
            name=path.stem,
            spikes=spikes,
            emg=file["emg"].astype(np.float32),
            mask=file["mask"].astype(bool) if "mask" in file else np.ones(len(spikes), bool),
            muscles=tuple(map(str, file["muscles"])),
            bin_size_s=float(file["bin_size_s"]),
            unit_ids=tuple(map(str, file["unit_ids"])) if "unit_ids" in file else None,
        )


def read_recordings(paths: Iterable[Path], *, for_training: bool = False) -> list[Recording]:
    """Read files and folders of files, with units and muscles in the order of the first."""
    files = [file for path in paths for file in (sorted(path.glob("*.npz")) if path.is_dir() else [path])]
    return [read_recording(file) for file in files]


def match_names(names: Sequence[str], reference: Sequence[str]) -> np.ndarray:
    """For each name in `reference`, its index in `names`, or -1. Letter case and outer spaces are ignored."""
    positions = _positions(names)
    return np.array([positions.get(key, -1) for key in _positions(reference)], dtype=np.intp)


def _positions(names: Sequence[str]) -> dict[str, int]:
    positions: dict[str, int] = {}
    for position, name in enumerate(names):
        if positions.setdefault(str(name).strip().casefold(), position) != position:
            raise InputError(f"The name {str(name)[:64]!r} occurs twice, letter case aside: rename one.")
    return positions


def write_recording(path: Path, recording: Recording) -> None:
    """Write a .npz file."""
    arrays = {key: value for key, value in vars(recording).items() if key != "name" and value is not None}
    with replacing(path) as scratch:
        np.savez_compressed(scratch, **arrays)
