"""The true EMG from a BRAND rig's stream, sent as feedback by a thread of its own so that no bin waits."""

import logging
import threading
from bisect import bisect_left
from collections import defaultdict
from typing import Any

import numpy as np
import redis

from cortexserve.brand import Bridge, Format
from cortexserve.client import Session
from cortexserve.errors import CortexServeError, InputError

logger = logging.getLogger(__name__)

EVERY_S = 0.5
# Entries that match no bin, or wait for theirs, are dropped beyond this many.
MOST_WAITING = 20_000


class Feeder:
    """An entry's index is that of the spikes' entry at the same time. Those of one bin are averaged."""

    def __init__(
        self, bridge: Bridge, session: Session, server: redis.Redis, form: Format, learn: bool
    ) -> None:
        self._bridge, self._session, self._redis, self._form = bridge, session, server, form
        self._learn, self._muscles, self._stream = learn, len(session.muscles), str(form.feedback_stream)
        newest: Any = server.xrevrange(self._stream, count=1)
        self._last_id = newest[0][0] if newest else b"0-0"
        self._waiting: list[tuple[int, np.ndarray]] = []
        self._done, self._said = threading.Event(), ""
        self._thread = threading.Thread(target=self._run, name="feedback", daemon=True)
        self.tally: dict[str, float] = {"feedback_bins": 0}

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._done.wait(EVERY_S):
            try:
                self.turn()
            except (redis.RedisError, CortexServeError) as error:
                self._say(f"Feedback is being lost: {error}")

    def turn(self) -> None:
        streams: Any = self._redis.xread({self._stream: self._last_id})
        if streams:
            entries = streams[0][1]
            self._last_id = entries[-1][0]
            self._waiting = [*self._waiting, *(self._read(fields) for _, fields in entries)][-MOST_WAITING:]
        if not (rows := self._whole_bins()):
            return
        first = min(rows)
        emg = np.full((max(rows) + 1 - first, self._muscles), np.nan)
        for number, parts in rows.items():
            emg[number - first] = np.mean(parts, axis=0)
        report = self._session.feedback(np.where(np.isfinite(emg), emg, np.nan), first, learn=self._learn)
        self.tally["feedback_bins"] += report.bins
        if report.r2_live is not None:
            self.tally["r2_live"] = report.r2_live
        if faults := [problem.detail for problem in report.problems if problem.code != "too_little_movement"]:
            self._say(" ".join(faults))

    def _whole_bins(self) -> dict[int, list[np.ndarray]]:
        """Take the waiting entries of the bins that have been decoded and whose EMG has all come."""
        decoded, rows = list(self._bridge.numbers.copy()), defaultdict(list)
        # A rig that has restarted counts from the beginning, so only its last rising run is meant.
        restarts = [at for at in range(1, len(decoded)) if decoded[at][0] <= decoded[at - 1][0]]
        decoded = decoded[restarts[-1] :] if restarts else decoded
        waiting, self._waiting = self._waiting, []
        for index, emg in waiting:
            place = bisect_left(decoded, (index,))
            if index > waiting[-1][0]:
                continue
            if place == len(decoded) or decoded[place][0] > waiting[-1][0]:
                self._waiting.append((index, emg))
            elif decoded[place][0] - index < self._bridge.factor:
                rows[decoded[place][1]].append(emg)
        return rows

    def _read(self, fields: dict[bytes, bytes]) -> tuple[int, np.ndarray]:
        form = self._form
        samples, index = (
            fields.get(form.feedback_field.encode(), b""),
            fields.get(form.index_field.encode(), b""),
        )
        if len(index) != 8 or len(samples) != self._muscles * np.dtype(form.feedback_dtype).itemsize:
            raise InputError(
                f"Each entry of {self._stream} needs {self._muscles} values as {form.feedback_dtype} in "
                f"{form.feedback_field!r}, and a uint64 in {form.index_field!r}."
            )
        return int.from_bytes(index, "little"), np.frombuffer(samples, form.feedback_dtype)

    def _say(self, message: str) -> None:
        if message != self._said:
            logger.warning("%s", message)
        self._said = message
