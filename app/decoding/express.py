"""Live frames in the usual case: one bin, in step, for a decoder that runs on the event loop.

All that arrive in one turn of the loop are decoded and answered in one call, so they need no task, future or
lock. Those take longer than the decoder. Any other frame goes to `Sessions.decode`, which has the rules.
"""

import asyncio
import time
from collections import defaultdict
from typing import Any, Protocol

import numpy as np

from app.decoding.queries import LiveQuery
from app.decoding.served import Served, decoded
from app.decoding.sessions import Sessions
from cortexserve.wire.decoding import Decoded
from models.emg.session import step_together


class Caller(Protocol):
    query: LiveQuery

    def answer(self, answer: Decoded, units: int) -> None: ...

    def queue(self, start: int, counts: np.ndarray) -> None: ...


Frame = tuple[Caller, int, np.ndarray, float]


class Express:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._waiting: dict[str, Frame] = {}

    def offer(self, caller: Caller, start: int, counts: np.ndarray) -> bool:
        """If this is true, the caller will soon be told to `answer` the frame or to `queue` it."""
        if caller.query.session_id in self._waiting:
            return False
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._run)
        self._waiting[caller.query.session_id] = caller, start, counts, time.perf_counter()
        return True

    def _run(self) -> None:
        batches: dict[Any, list[tuple[Served, Frame]]] = defaultdict(list)
        waiting, self._waiting = self._waiting, {}
        for frame in waiting.values():
            caller, start, counts, _ = frame
            if served := self._sessions.in_step(caller.query, start, counts.size):
                batches[served.kind].append((served, frame))
            else:
                caller.queue(start, counts)
        for batch in batches.values():
            self._decode(batch)

    def _decode(self, batch: list[tuple[Served, Frame]]) -> None:
        sessions, began = [served.session for served, _ in batch], time.perf_counter()
        runner, spikes = (
            self._sessions.runners[sessions[0].decoder.name],
            [frame[2][None] for _, frame in batch],
        )
        try:
            outputs = step_together(sessions, spikes)
        except Exception:  # each is tried again alone, and the one at fault is told why
            for _, (caller, start, counts, _) in batch:
                caller.queue(start, counts)
            return
        ended, late = time.perf_counter(), 0
        for (served, (caller, start, counts, since)), bins, emg in zip(batch, spikes, outputs, strict=True):
            answer = decoded(served.name, served.session, start, emg, 0)
            late += served.remember(start, bins, answer, ended - since)
            caller.answer(answer, counts.size)
        runner.metrics.count_batch([frame[3] for _, frame in batch], began, ended)
        runner.metrics.count_bins(len(batch), late, 0)
