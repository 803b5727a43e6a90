"""A session as plain data: its calibration, and where its stream has got to."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cortexserve.errors import ConflictError
from cortexserve.wire import limits
from models.emg.calibration.fitting import Report
from models.emg.decoder import Calibration
from models.emg.drift import Drift, DriftMonitor


class Fit(NamedTuple):
    """A session's own calibration. `made_at` is in seconds since the epoch."""

    calibration: Calibration
    report: Report
    made_at: float


class Answer(NamedTuple):
    start: int
    emg: np.ndarray
    muscles: tuple[str, ...]
    units: int
    calibrated: bool
    drift: Drift
    missed: int


class Recent:
    """The last bins in and out, for watching a session. They are never written to disk."""

    def __init__(self, calibration: Calibration) -> None:
        self._spikes = np.zeros((limits.RECENT_BINS, calibration.width), np.uint8)
        self._emg = np.zeros((limits.RECENT_BINS, len(calibration.layout.muscles)), np.float32)
        self._count = 0

    def add(self, spikes: np.ndarray, emg: np.ndarray) -> None:
        kept = min(len(spikes), limits.RECENT_BINS)
        rows = self._count % limits.RECENT_BINS if kept == 1 else self._rows(self._count, kept)
        self._spikes[rows], self._emg[rows] = spikes[-kept:], emg[-kept:]
        self._count += kept

    def last(self, bins: int) -> tuple[np.ndarray, np.ndarray]:
        bins = min(bins, self._count)
        rows = self._rows(self._count - bins, bins)
        return self._spikes[rows], self._emg[rows]

    def forget(self) -> None:
        self._count = 0

    @staticmethod
    def _rows(first: int, bins: int) -> np.ndarray:
        return np.arange(first, first + bins) % limits.RECENT_BINS


@dataclass
class Session:
    """`calibration` is that of `fit`, or the checkpoint's own if the session has none. `next` is the number
    of the next bin, and `last` identifies the last request, with its answer, in case it is repeated."""

    fit: Fit | None
    calibration: Calibration
    state: np.ndarray
    next: int = 0
    last: tuple[tuple[int, int], Answer] | None = None
    latency_s: float | None = None
    used_at: float = field(default_factory=time.monotonic)
    monitor: DriftMonitor = field(init=False)
    recent: Recent = field(init=False)

    def __post_init__(self) -> None:
        self.monitor = DriftMonitor(self.calibration, calibrated=self.fit is not None)
        self.recent = Recent(self.calibration)

    def repeated(self, start: int | None, spikes: np.ndarray) -> Answer | None:
        """The last answer, if this request is the last one again."""
        if self.last and start == self.last[0][0] and (start, hash(spikes.tobytes())) == self.last[0]:
            return self.last[1]
        return None

    def place(self, start: int | None, over_gaps: bool) -> int:
        """The number of a request's first bin, if the request may go here."""
        if start is None or start == self.next:
            return self.next
        if over_gaps and start > self.next:
            return start
        raise ConflictError(
            f"The session's next bin is {self.next}. Send that one, reset the session, or pass "
            "on_gap=continue to skip ahead.",
            "start_mismatch",
            expected=self.next,
        )

    def commit(self, start: int, spikes: np.ndarray, state: np.ndarray, emg: np.ndarray) -> Answer:
        """Move on past bins that have been decoded and shown to the monitor."""
        calibration, missed = self.calibration, start - self.next
        muscles, calibrated = calibration.layout.muscles, self.fit is not None
        answer = Answer(start, emg, muscles, calibration.width, calibrated, self.monitor.drift, missed)
        if missed:
            self.recent.forget()
        self.recent.add(spikes, emg)
        self.state, self.next, self.used_at = state, start + len(spikes), time.monotonic()
        self.last = ((start, hash(spikes.tobytes())), answer) if len(spikes) <= limits.REPEAT_BINS else None
        return answer
