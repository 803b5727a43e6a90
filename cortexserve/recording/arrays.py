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

    `mask` (bins,) is true for the bins to fit and score on. `outage` (bins,), if there was any, is true
    where the units were not being recorded; the mask is false there. With no EMG there are no muscles.
    A session's record also has its output, `decoded` (bins, muscles), and the name of the decoder.
    """

    name: str
    spikes: np.ndarray
    emg: np.ndarray
    mask: np.ndarray
    muscles: tuple[str, ...]
    bin_size_s: float
    unit_ids: tuple[str, ...] | None = None
    outage: np.ndarray | None = None
    decoded: np.ndarray | None = None
    decoded_by: str | None = None

    def __len__(self) -> int:
        return len(self.spikes)

    def __getitem__(self, bins: slice) -> "Recording":
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        cut: dict[str, Any] = {name: array[bins] for name, array in arrays.items()}
        return replace(self, **cut)

    @property
    def observed(self) -> np.ndarray:
        """True for the bins whose counts are real, which are all that statistics of the spikes may take."""
        return np.ones(len(self), bool) if self.outage is None else ~self.outage

    @property
    def labelled(self) -> bool:
        """Whether it has any EMG to fit or score on."""
        return bool(np.isfinite(self.emg).any(axis=1)[self.mask].any())

    def stretches(self) -> list["Recording"]:
        """The parts between its outages."""
        return [self[first:end] for first, end in runs(self.observed)]

    def with_muscles(self, muscles: tuple[str, ...]) -> "Recording":
        """With these columns of EMG, missing throughout for a muscle that it lacks."""
        if self.muscles == muscles:
            return self
        columns = match_names(self.muscles, muscles)

        def arranged(values: np.ndarray) -> np.ndarray:
            return np.pad(values, ((0, 0), (0, 1)), constant_values=np.nan).take(columns, axis=1)

        decoded = None if self.decoded is None else arranged(self.decoded)
        return replace(self, emg=arranged(self.emg), decoded=decoded, muscles=muscles)


def runs(marks: np.ndarray) -> np.ndarray:
    """The first index of each run of true values, and the index after its last: (runs, 2)."""
    return np.flatnonzero(np.diff(marks, prepend=False, append=False)).reshape(-1, 2)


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
    labelled = any(np.size(arrays[key]) for key in ("emg", "muscles") if arrays.get(key) is not None)
    needed = ("spikes", "emg", "muscles", "bin_size_s") if labelled else ("spikes", "bin_size_s")
    if absent := [key for key in needed if arrays.get(key) is None]:
        raise InputError(f"A recording needs {', '.join(absent)}; this holds {listed(arrays) or 'nothing'}.")
    spikes = np.asarray(arrays["spikes"])
    if spikes.ndim != 2 or spikes.size == 0:
        raise InputError(f"spikes is shaped {spikes.shape}, but must be bins × units.")
    emg = _emg(arrays["emg"]) if labelled else np.empty((len(spikes), 0), np.float32)
    if len(spikes) != len(emg):
        turned = spikes.shape[1] in emg.shape or len(spikes) == emg.shape[1]
        raise InputError(
            f"spikes is shaped {spikes.shape} and emg {emg.shape}, but both need one row per bin. "
            + ("Transpose them so that time comes first." if turned else "Cut them to one time axis.")
        )
    ids, decoded, decoder = (arrays.get(key) for key in ("unit_ids", "decoded", "decoded_by"))
    if decoded is not None and np.shape(decoded) != emg.shape:
        raise InputError(f"decoded is shaped {np.shape(decoded)}, but must be like emg: {emg.shape}.")
    outage = _marks(arrays, "outage", len(spikes), False)
    return Recording(
        name=name,
        spikes=np.ascontiguousarray(as_counts(spikes)),
        emg=emg,
        mask=_marks(arrays, "mask", len(spikes), True) & ~outage,
        muscles=_names(arrays["muscles"], "muscles", "emg", emg.shape) if labelled else (),
        bin_size_s=_bin_size(arrays["bin_size_s"]),
        unit_ids=None if ids is None else _names(ids, "unit_ids", "spikes", spikes.shape),
        outage=outage if outage.any() else None,
        decoded=None if decoded is None else np.asarray(decoded, np.float32),
        decoded_by=None if decoder is None else str(decoder),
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


def _marks(arrays: Mapping[str, Any], key: str, bins: int, default: bool) -> np.ndarray:
    marks = np.full(bins, default) if arrays.get(key) is None else np.ravel(arrays[key])
    if len(marks) != bins or marks.dtype.kind not in "biuf" or ((marks != 0) & (marks != 1)).any():
        raise InputError(f"{key} must hold one true or false for each of the {bins} bins.")
    return marks.astype(bool)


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
