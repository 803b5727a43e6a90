"""A session as the service holds it: numbered requests, and the last answer."""

import asyncio
import time
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from app.decoding.queries import LiveQuery
from app.decoding.runner import Runner
from cortexserve.errors import ConflictError
from cortexserve.wire import limits
from cortexserve.wire.decoding import Decoded, SessionView
from models.emg.decoding import Step
from models.emg.session import Session


@dataclass(slots=True)
class Served:
    """`last` identifies the last request, with its answer, in case it is repeated. `learning` is its last
    lesson."""

    name: str
    session: Session
    runner: Runner
    last: tuple[int, Decoded] | None = None
    learning: asyncio.Task[None] | None = None
    latency_s: float | None = None
    used_at: float = field(default_factory=time.monotonic)

    def repeated(self, start: int | None, spikes: np.ndarray) -> Decoded | None:
        """The last answer, if this request is the last one again. A frame's counts come flat."""
        if self.last is None or start != self.last[1].start or spikes.size > limits.FRAME_BYTES:
            return None
        digest, answer = self.last
        same_shape = spikes.ndim == 1 or len(spikes) == len(answer.emg)
        return answer if same_shape and hash(spikes.tobytes()) == digest else None

    def admit(self, query: LiveQuery, start: int | None, spikes: np.ndarray) -> tuple[int, np.ndarray]:
        """The number of a request's first bin and its counts (bins, units), if they may come next."""
        expected = self.session.next
        if start is None:
            start = expected
        elif start < expected or (start > expected and query.on_gap != "continue"):
            raise ConflictError(
                f"The session's next bin is {expected}. Send that one, reset the session, or skip ahead with",
                "start_mismatch",
                option="on_gap",
                value="continue",
                expected=expected,
            )
        if spikes.ndim == 1:
            width = self.session.state.calibration.width
            spikes = spikes.reshape(-1, spikes.size if spikes.size % width else width)
        self.session.check(spikes)
        return start, spikes

    def take(self, start: int, spikes: np.ndarray, step: Step, began: float) -> Decoded:
        """Move on past admitted bins that have been through the decoder, and give their answer."""
        session = self.session
        missed, session.next = start - session.next, start
        answer = decoded(self.name, session, start, session.take(spikes, step), missed)
        self.count(len(spikes), missed, began)
        self.last = hash(spikes.tobytes()), answer
        return answer

    def count(self, bins: int, missed: int, began: float) -> None:
        """Note bins that the session has decoded, whose request `began` by `time.perf_counter`."""
        self.used_at, self.latency_s = time.monotonic(), time.perf_counter() - began
        late = self.latency_s > bins * self.session.state.calibration.layout.bin_size_s
        self.runner.metrics.count_bins(bins, bins * late, missed)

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
