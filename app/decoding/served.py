"""A session as the service holds it: numbered requests, the last answer, and its recent bins."""

import time
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from cortexserve.errors import ConflictError
from cortexserve.wire import limits
from cortexserve.wire.decoding import Decoded, RecentBins, SessionView
from models.emg.session import Session


class Recent:
    """The last bins in and out, for watching a session. They are never written to disk."""

    def __init__(self, units: int, muscles: int) -> None:
        self._spikes = np.zeros((limits.RECENT_BINS, units), np.uint8)
        self._emg = np.zeros((limits.RECENT_BINS, muscles), np.float32)
        self._count = 0

    def add(self, spikes: np.ndarray, emg: np.ndarray) -> None:
        if len(spikes) == 1:
            row = self._count % limits.RECENT_BINS
            self._spikes[row], self._emg[row] = spikes, emg
            self._count += 1
        else:
            rows = self._rows(self._count, min(len(spikes), limits.RECENT_BINS))
            self._spikes[rows], self._emg[rows] = spikes[-len(rows) :], emg[-len(rows) :]
            self._count += len(rows)

    def last(self, bins: int) -> tuple[np.ndarray, np.ndarray]:
        bins = min(bins, self._count, limits.RECENT_BINS)
        rows = self._rows(self._count - bins, bins)
        return self._spikes[rows], self._emg[rows]

    @staticmethod
    def _rows(first: int, bins: int) -> np.ndarray:
        return np.arange(first, first + bins) % limits.RECENT_BINS


@dataclass(slots=True)
class Served:
    """`last` identifies the last request, with its answer, in case it is repeated."""

    name: str
    session: Session
    last: tuple[int, Decoded] | None = None
    recent: Recent | None = None
    latency_s: float | None = None
    used_at: float = field(default_factory=time.monotonic)

    @property
    def kind(self) -> tuple[str, int, int, float]:
        """Sessions of one kind can share a batch."""
        return self.session.decoder.name, *self.session.state.calibration.layout.shape

    def repeated(self, start: int | None, spikes: np.ndarray) -> Decoded | None:
        """The last answer, if this request is the last one again. A frame's counts come flat."""
        if self.last is None or start != self.last[1].start or spikes.size > limits.FRAME_BYTES:
            return None
        digest, answer = self.last
        same_shape = spikes.ndim == 1 or len(spikes) == len(answer.emg)
        return answer if same_shape and hash(spikes.tobytes()) == digest else None

    def place(self, start: int | None, over_gaps: bool) -> int:
        """The number of a request's first bin, if the request may go here."""
        expected = self.session.next
        if start is None or start == expected:
            return expected
        if over_gaps and start > expected:
            return start
        raise ConflictError(
            f"The session's next bin is {expected}. Send that one, reset the session, or skip ahead with",
            "start_mismatch",
            option="on_gap",
            value="continue",
            expected=expected,
        )

    def remember(
        self, start: int, spikes: np.ndarray, emg: np.ndarray, answer: Decoded | None, latency_s: float
    ) -> int:
        """Note bins that the session has decoded, and give how many were late. `emg` may be its end alone."""
        self.session.next, self.used_at, self.latency_s = start + len(spikes), time.monotonic(), latency_s
        self.last = (hash(spikes.tobytes()), answer) if answer else None
        self.recent = self.recent or Recent(spikes.shape[1], emg.shape[1])
        self.recent.add(spikes, emg)
        return len(spikes) * (latency_s > len(spikes) * self.session.state.calibration.layout.bin_size_s)

    def view(self, recent: int = 0) -> SessionView:
        bins = None
        if recent:
            spikes, emg = (part.tolist() for part in (self.recent or Recent(0, 0)).last(recent))
            bins = RecentBins(self.session.next - len(spikes), spikes, emg)
        return replace(
            self.session.view(),
            session_id=self.name,
            latency_ms=None if self.latency_s is None else round(self.latency_s * 1000, 3),
            idle_s=round(time.monotonic() - self.used_at, 1),
            recent=bins,
        )


def decoded(name: str, session: Session, start: int, emg: np.ndarray, missed: int) -> Decoded:
    """The answer for bins that the session has just taken."""
    state, rows = session.state, cast(list, emg)
    muscles, calibrated = state.calibration.layout.muscles, session.fit is not None
    return Decoded(name, session.decoder.name, start, rows, muscles, calibrated, state.monitor.drift, missed)
