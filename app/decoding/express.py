"""Live bins in the usual case: one bin, in step, for a decoder that runs on the event loop.

They need no task, future or lock, which take longer than the decoder. Frames that arrive in one turn of the
loop are decoded together. Any other bins go to `Sessions.decode`, which has the rules for them.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from app.decoding.queries import LiveQuery
from app.decoding.runner import Job
from app.decoding.served import Served
from app.decoding.sessions import Sessions
from cortexserve.wire.decoding import Decoded
from models.emg.decoding import slices

# A request's query, counts and `start`, and when it came by `time.perf_counter`.
Bin = tuple[LiveQuery, np.ndarray, int | None, float]
Tell = Callable[[Bin, Decoded | None], None]
# A larger batch falls out of the processor's cache, and keeps its first answers waiting.
AT_ONCE = 48


class Express:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._waiting: dict[str, tuple[Bin, Tell]] = {}
        self._first_of_turn = True

    def _decode(self, bins: Sequence[Bin]) -> list[Decoded | None]:
        """The answers to bins of different sessions, and None for each that is not the usual case."""
        answers: list[Decoded | None] = [None] * len(bins)
        batches: dict[Any, list[tuple[int, Served, Job, float]]] = defaultdict(list)
        for place, (query, spikes, start, came) in enumerate(bins):
            if (served := self._sessions.in_step(query, start)) and served.runner.on_loop:
                state = served.session.state
                if spikes.shape[-1] == spikes.size == state.calibration.width:
                    job = state.calibration, state.hidden, spikes.reshape(1, -1)
                    batches[served.runner, state.calibration.layout.shape].append((place, served, job, came))
        for (runner, _), batch in batches.items():
            _, _, jobs, arrivals = zip(*batch, strict=True)
            with suppress(Exception):  # the rest are tried again alone, and the one at fault is told why
                for (place, served, job, came), step in zip(batch, runner.now(jobs, arrivals), strict=True):
                    answers[place] = served.take(served.session.next, job[2], step, came)
        return answers

    def at_once(self, bin_: Bin) -> Decoded | None:
        """The answer to a turn's first bin over HTTP, or None. Those behind it do better in a batch."""
        if not self._first_of_turn:
            return None
        self._first_of_turn = False
        asyncio.get_running_loop().call_soon(setattr, self, "_first_of_turn", True)
        return self._decode([bin_])[0]

    def offer(self, bin_: Bin, tell: Tell) -> bool:
        """If this is true, `tell` is given the bin's answer, or None, at the end of this turn."""
        if (name := bin_[0].session_id) in self._waiting:
            return False
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._run)
        self._waiting[name] = bin_, tell
        return True

    def _run(self) -> None:
        waiting, self._waiting = list(self._waiting.values()), {}
        for rows in slices(len(waiting), AT_ONCE):
            bins, tells = zip(*waiting[rows], strict=True)
            for bin_, tell, answer in zip(bins, tells, self._decode(bins), strict=True):
                tell(bin_, answer)
