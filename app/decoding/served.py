"""A session as the service holds it: numbered requests, and the last answer."""

import asyncio
import time
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from cortexserve.errors import ConflictError
from cortexserve.wire import limits
from cortexserve.wire.decoding import Decoded, SessionView
from models.emg.session import Session


@dataclass(slots=True)
class Served:
    """`last` identifies the last request, with its answer, in case it is repeated. `learning` is its last
    lesson."""

    name: str
    session: Session
    last: tuple[int, Decoded] | None = None
    learning: asyncio.Task[None] | None = None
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

    def remember(self, start: int, spikes: np.ndarray, answer: Decoded | None, latency_s: float) -> int:
        """Note bins that the session has decoded, and give how many were late."""
        self.session.next, self.used_at, self.latency_s = start + len(spikes), time.monotonic(), latency_s
        self.last = (hash(spikes.tobytes()), answer) if answer else None
        return len(spikes) * (latency_s > len(spikes) * self.session.state.calibration.layout.bin_size_s)

    def rest(self) -> None:
        """Give back the memory for feedback, if it has long been too late for any."""
        if (trail := self.session.state.trail) and time.monotonic() - self.used_at > 6 * limits.FEEDBACK_S:
            trail.trim()

    def view(self, recent: int = 0) -> SessionView:
        return replace(
            self.session.view(recent),
            session_id=self.name,
            latency_ms=None if self.latency_s is None else round(self.latency_s * 1000, 3),
            idle_s=round(time.monotonic() - self.used_at, 1),
        )


def decoded(name: str, session: Session, start: int, emg: np.ndarray, missed: int) -> Decoded:
    """The answer for bins that the session has just taken."""
    state, rows = session.state, cast(list, emg)
    muscles, calibrated = state.calibration.layout.muscles, session.fit is not None
    return Decoded(name, session.decoder.name, start, rows, muscles, calibrated, state.monitor.drift, missed)
