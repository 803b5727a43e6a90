"""The true EMG from a BRAND rig's stream, sent as feedback by a thread of its own so that no bin waits."""

import logging
import threading
from bisect import bisect_left
from collections import defaultdict
from typing import Any

import numpy as np
import redis

from cortexserve.brand.bridge import Bridge, newest_entry, read_entry
from cortexserve.errors import CortexServeError

logger = logging.getLogger(__name__)

EVERY_S = 0.5
# Entries that match no bin, or wait for theirs, are dropped beyond this many.
MOST_WAITING = 20_000


class Feeder:
    """An entry's index is that of the spikes' entry at the same time. Those of one bin are averaged."""

    def __init__(self, bridge: Bridge, learn: bool) -> None:
        self._bridge, self._learn = bridge, learn
        self._muscles, self._stream = len(bridge.session.muscles), str(bridge.form.feedback_stream)
        self._last_id, _ = newest_entry(bridge.server, self._stream)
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
        streams: Any = self._bridge.server.xread({self._stream: self._last_id})
        if streams:
            entries = streams[0][1]
            self._last_id = entries[-1][0]
            new = [read_entry(fields, self._bridge.form, "feedback", self._muscles) for _, fields in entries]
            self._waiting = (self._waiting + new)[-MOST_WAITING:]
        if not (rows := self._whole_bins()):
            return
        first = min(rows)
        emg = np.full((max(rows) + 1 - first, self._muscles), np.nan)
        for number, parts in rows.items():
            emg[number - first] = np.mean(parts, axis=0)
        emg[np.isinf(emg)] = np.nan
        report = self._bridge.session.feedback(emg, first, learn=self._learn)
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

    def _say(self, message: str) -> None:
        if message != self._said:
            logger.warning("%s", message)
        self._said = message
