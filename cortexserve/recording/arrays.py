"""A recording, and the checks that make one out of named arrays."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cortexserve.binning import check_bin_size
from cortexserve.counts import as_counts
from cortexserve.errors import InputError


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


def _positions(names: Sequence[str]) -> dict[str, int]:
    positions: dict[str, int] = {}
    for position, name in enumerate(names):
        if positions.setdefault(str(name).strip().casefold(), position) != position:
            raise InputError(f"The name {str(name)[:64]!r} occurs twice, letter case aside: rename one.")
    return positions


def checked(name: str, arrays: Mapping[str, Any]) -> Recording:
    if absent := [key for key in ("spikes", "emg", "muscles", "bin_size_s") if arrays.get(key) is None]:
        raise InputError(f"A recording needs {', '.join(absent)}; this holds {listed(arrays) or 'nothing'}.")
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


def same_bins(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-3)


def listed(names: Iterable[str]) -> str:
    return ", ".join(list(names)[:20])
