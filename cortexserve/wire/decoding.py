"""What a decoding session takes and answers, in the service, in its client and with no server."""

import re
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np

from cortexserve.errors import InputError

NAME_PATTERN = r"^[A-Za-z0-9._-]{1,64}$"


def check_name(what: str, name: str) -> str:
    """The name of a session or a decoder must fit in a URL's path, which cannot be dots alone."""
    if not (isinstance(name, str) and re.fullmatch(NAME_PATTERN, name)) or name in (".", ".."):
        raise InputError(f"{what} is 1 to 64 letters, digits, '.', '_' or '-'.")
    return name


@dataclass(frozen=True)
class Window:
    """Consecutive bins, run from a fresh state: counts (bins, units), EMG (bins, muscles) with NaN where
    it is missing, and a mask (bins,) that is true for the bins to fit on."""

    spikes: np.ndarray
    emg: np.ndarray | None = None
    mask: np.ndarray | None = None


@dataclass(frozen=True)
class CalibrationRequest:
    windows: list[Window]
    muscles: list[str] | None = None
    unit_ids: list[str] | None = None
    bin_size_s: float | None = None
    force: bool = False


@dataclass(frozen=True)
class CalibrationReport:
    """`r2_after` is cross-validated, and `r2_per_muscle` follows `muscles`. `r2_before` scores the
    checkpoint's own readout. Without EMG they are null.

    `silent_units` are the columns that never fired; `absent_units` are the decoder's that the rig lacks.
    """

    bins: int
    muscles: tuple[str, ...]
    silent_units: list[int]
    r2_before: float | None = None
    r2_after: float | None = None
    r2_per_muscle: list[float | None] | None = None
    absent_units: list[str] = field(default_factory=list)
    applied: bool = True
    decoder: str | None = None


@dataclass(frozen=True)
class Drift:
    """`shift` is the share of the units whose firing rate has changed since the calibration; it is null
    without one. Units are the rig's columns."""

    recalibrate: bool = False
    reason: str | None = None
    shift: float | None = None
    silent_units: tuple[int, ...] = ()
    noisy_units: tuple[int, ...] = ()


@dataclass(frozen=True)
class Status:
    """What a session takes and gives. It has no layout while its decoder waits for a calibration."""

    decoder: str | None = None
    units: int | None = None
    muscles: tuple[str, ...] | None = None
    bin_size_s: float | None = None
    calibrated: bool = False
    drift: Drift = Drift()


@dataclass
class Decoded:
    """One row of `emg` per bin. `missed` counts the bins skipped just before `start`."""

    session_id: str
    decoder: str
    start: int
    emg: list[list[float]]
    muscles: tuple[str, ...]
    calibrated: bool
    drift: Drift
    missed: int


@dataclass(frozen=True)
class RecentBins:
    start: int
    spikes: list[list[int]]
    emg: list[list[float]]


@dataclass(frozen=True)
class SessionView(Status):
    """`next` is the number of the next bin. `latency_ms` is the last request's time in the decoder's queue
    and in the decoder. With no server, the fields from `session_id` on are null."""

    next: int = 0
    calibrated_at: datetime | None = None
    calibration: CalibrationReport | None = None
    session_id: str | None = None
    latency_ms: float | None = None
    idle_s: float | None = None
    recent: RecentBins | None = None


@dataclass(frozen=True)
class SessionList:
    sessions: list[SessionView]
