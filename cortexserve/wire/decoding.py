"""What a decoding session takes and answers, in the service, in its client and with no server."""

import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

import numpy as np

from cortexserve.errors import InputError

NAME_PATTERN = r"^[A-Za-z0-9._-]{1,64}$"

Mode = Literal["auto", "add", "replace"]
Action = Literal["replaced", "added", "kept", "learned"]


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
    mode: Mode = "auto"
    dry_run: bool = False


@dataclass(frozen=True)
class Problem:
    """`muscles` are those that it concerns, if not all."""

    code: str
    detail: str
    muscles: tuple[str, ...] = ()


@dataclass(frozen=True)
class CalibrationReport:
    """`action` is what became of the calibration in force, or in a dry run what would, and `reason` says why.

    `r2_after` is cross-validated, and `r2_per_muscle` follows `muscles`. On the same bins, `r2_current`
    scores the calibration that was in force, and `r2_before` the checkpoint's own readout. Without EMG they
    are null. `silent_units` are the columns that never fired; `absent_units` are the decoder's that the rig
    lacks.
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
    action: Action = "replaced"
    reason: str = ""
    r2_current: float | None = None
    problems: list[Problem] = field(default_factory=list)
    dry_run: bool = False


@dataclass(frozen=True, kw_only=True)
class HistoryEntry(CalibrationReport):
    """`made_at` is when it took effect, and `calibrated_at` the age of the EMG that its readout rests on."""

    made_at: datetime
    calibrated_at: datetime


@dataclass(frozen=True)
class History:
    """The newest comes first, and is in force."""

    calibrations: list[HistoryEntry]


@dataclass(frozen=True)
class Drift:
    """`shift` is the share of the units whose firing rate has changed since the calibration; it is null
    without one. Units are the rig's columns. With `signal_lost` the array is silent, and the output at
    rest."""

    recalibrate: bool = False
    reason: str | None = None
    shift: float | None = None
    silent_units: tuple[int, ...] = ()
    noisy_units: tuple[int, ...] = ()
    signal_lost: bool = False


@dataclass(frozen=True)
class FeedbackReport:
    """`bins` of this feedback were new. `r2_live` scores what the session had answered, over the last
    `scored_bins` with feedback, and `r2_per_muscle` follows `muscles`. The readout in force has learned from
    `learned_bins`, and `problems` are those of the last few seconds that it was to learn from."""

    bins: int
    r2_live: float | None
    r2_per_muscle: list[float | None]
    muscles: tuple[str, ...]
    scored_bins: int
    learned_bins: int
    problems: list[Problem]
    drift: Drift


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
    """`emg` is what was decoded. `true_emg` is null without feedback, and holds null where none has come."""

    start: int
    spikes: list[list[int]]
    emg: list[list[float]]
    true_emg: list[list[float | None]] | None = None


@dataclass(frozen=True)
class RecordStatus:
    """`file` is the stream's record, once any of it is written. `problem` says why the disk does not keep
    up, and `lost_bins` were left out for that."""

    file: str | None
    lost_bins: int
    problem: str | None


@dataclass(frozen=True)
class RefusedBins:
    code: str
    detail: str
    at: datetime


@dataclass(frozen=True)
class SessionView(Status):
    """`next` is the number of the next bin. `latency_ms` is the last request's time in the decoder's queue
    and in the decoder. With no server, the fields from `session_id` on are null."""

    next: int = 0
    calibrated_at: datetime | None = None
    calibration: CalibrationReport | None = None
    r2_live: float | None = None
    feedback: FeedbackReport | None = None
    #: Null unless the session is being recorded.
    record: RecordStatus | None = None
    #: Whether the calibration is too old to begin on.
    stale: bool = False
    session_id: str | None = None
    #: False for a session that is only stored. A list gives little more than the name of such a one.
    in_memory: bool | None = None
    #: Why its last bins were refused, if none have been taken since.
    refusal: RefusedBins | None = None
    latency_ms: float | None = None
    idle_s: float | None = None
    recent: RecentBins | None = None


@dataclass(frozen=True)
class SessionList:
    sessions: list[SessionView]
