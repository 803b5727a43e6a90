"""Numbering a session's bins, and bringing the service back into step when it has lost some."""

import logging
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import urlencode

import msgspec
import numpy as np

from cortexserve.client.live import LiveSocket
from cortexserve.client.transport import CONNECT_S, Retries, Transport, parse
from cortexserve.errors import (
    ConflictError,
    CortexServeError,
    InputError,
    NotFoundError,
    OverloadedError,
    UnavailableError,
    from_json,
)
from cortexserve.wire.decoding import Status
from cortexserve.wire.frames import FIELDS_HEADER, NPY_TYPE, pack_frame, pack_npy, unpack_frame, unpack_npy
from cortexserve.wire.limits import REPEAT_BINS

logger = logging.getLogger("cortexserve.client")

# Ten time constants of `linear`'s slowest filter, and at least CortexFM's window.
REPLAY_S, MIN_REPLAY_BINS = 5.0, 64
# A connection can die without a sign, so a silent one is replaced after this long, and then twice as long.
FIRST_WAIT_S = 2.0
# Bins after such a pause begin a new run, which yesterday's calibration must not slip into.
PAUSE_S = 600.0

# Bins travel as frames on a WebSocket, or as .npy over HTTP, which has its own time-outs.
Link = Literal["socket", "http"]


class Sender:
    """`next` is the number of the next bin, or None until the service has said where the session stands."""

    def __init__(self, transport: Transport, names: dict[str, str], reuse: bool, uncalibrated: bool) -> None:
        names = names | {"uncalibrated": "true"} if uncalibrated else names
        self._transport, self._names, self._id, self._reuse = transport, names, names["session_id"], reuse
        self._socket: LiveSocket | None = None
        # The link on which the service is known to stand where its last answer left it.
        self._in_step: Link | None = None
        self.status = Status()
        self.recoveries = 0
        self._used_at = time.time()
        self.forget()

    def forget(self) -> None:
        self.disconnect()
        self.next: int | None = None
        self._running = False
        self._answered = 0  # where the service stood after its last answer
        self._recent: deque[tuple[int, np.ndarray]] = deque()

    def disconnect(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = self._in_step = None

    def look(self) -> None:
        """Learn the session's layout. Only the socket tells it for a session that has not begun."""
        try:
            self._locate("socket", time.monotonic() + CONNECT_S)
        finally:
            self.disconnect()

    def hear(self, fields: dict[str, Any]) -> None:
        status = msgspec.convert(msgspec.to_builtins(self.status) | fields, Status)
        if self.status.calibrated and not status.calibrated:
            raise ConflictError(
                "The service no longer has this session's calibration: it was deleted, or the database or "
                "the decoder has changed. Calibrate again, or import a saved calibration.",
                "calibration_lost",
            )
        if status.drift.signal_lost and not self.status.drift.signal_lost:
            logger.warning("The array of session %s is silent, so its output is at rest.", self._id)
        if status.drift.recalibrate and not self.status.drift.recalibrate:
            logger.warning("Drift in session %s. %s", self._id, status.drift.reason)
        self.status = status

    def send(self, link: Link, counts: np.ndarray, patience_s: float) -> np.ndarray:
        """The EMG for uint8 `counts` (bins, units), tried for up to `patience_s`."""
        now = time.time()  # unlike the monotonic clock, it runs on while a laptop sleeps
        if now - self._used_at > PAUSE_S:
            self.forget()
        self._used_at = now
        retries, wait_s, sent = Retries(patience_s), FIRST_WAIT_S, False
        while True:
            deadline = time.monotonic() + min(wait_s, retries.left_s)
            # Whatever ends this try early, Ctrl-C too, leaves the service's place unknown.
            in_step, self._in_step = self._in_step == link, None
            try:
                if not in_step or counts.shape[1] != self.status.units:
                    self._catch_up(link, counts, sent, deadline)
                sent = True
                if (emg := self._deliver(link, counts, deadline)) is not None:
                    self._in_step = link
                    return emg
                self._reset(link, deadline)
                raise UnavailableError("The service keeps losing this session: is something resetting it?")
            except (UnavailableError, OverloadedError) as error:
                wait_s *= 2 if error.code == "timeout" else 1
                if not (self._transport.reached and retries.pause()):
                    if link == "socket" and self._running:  # a rig goes on, so the bins keep their place
                        self._keep(counts)
                    raise
            except ConflictError as error:
                # The service may have lost its place. Catching up tells it that this is no new start.
                if not (in_step and error.code in ("calibration_stale", "not_calibrated")):
                    raise
                sent = False
            except KeyboardInterrupt:
                if sent:  # the bins may have arrived, so the next ones must not take their numbers
                    self._keep(counts)
                raise

    def skip(self, bins: int) -> None:
        # Before the first answer there is nothing to leave a gap in, and bin 0 is where staleness is checked.
        if self.next is not None and self._running:
            self.next += bins

    def _query(self) -> dict[str, str]:
        reuse = self._reuse or self._running
        return {**self._names, "on_gap": "continue", "reuse": str(reuse).lower()}

    def _locate(self, link: Link, deadline: float) -> int:
        """The number of the bin that the service expects next."""
        if link == "socket":
            self.disconnect()
            self._socket = LiveSocket(self._transport, urlencode(self._query()), deadline)
            view = self._socket.receive(deadline)
        else:
            try:
                view = parse(self._transport.once("GET", f"/sessions/{self._id}").content)
            except NotFoundError as error:
                if error.code != "no_session":
                    raise
                view = {"next": 0, "calibrated": False}
        if isinstance(view, bytes) or "next" not in view:
            raise CortexServeError("The answer is not cortexserve's: check the URL.", "bad_answer")
        self.hear(view)
        return view["next"]

    def _exchange(self, link: Link, start: int, bins: np.ndarray, deadline: float) -> tuple[np.ndarray, int]:
        """One try. Gives the EMG, flat, and how many bins the service skipped just before `start`."""
        if link == "http":
            query, headers = self._query() | {"start": str(start)}, {"content-type": NPY_TYPE}
            answer = self._transport.once(
                "POST", "/decode", params=query, content=pack_npy(bins), headers=headers
            )
            fields = parse(answer.headers.get(FIELDS_HEADER, ""))
            self.hear(fields)
            return unpack_npy(answer.content).ravel(), fields["missed"]
        assert self._socket
        message, missed = self._socket.exchange(pack_frame(start, bins), deadline), 0
        while isinstance(message, dict):
            kind = message.pop("type", None)
            if kind == "error":
                raise from_json(message.pop("status"), message)
            if kind == "gap":
                missed = message["missed"]
            elif kind == "status":
                self.hear(message)
            message = self._socket.receive(deadline)
        return unpack_frame(message, "<f4")[1], missed

    def _deliver(self, link: Link, counts: np.ndarray, deadline: float) -> np.ndarray | None:
        """None if the service turns out to have lost its place, and so has decoded from the wrong state."""
        assert self.next is not None
        emg, missed = self._exchange(link, self.next, counts, deadline)
        if missed > self.next - self._answered:
            return None
        if emg.size != len(counts) * len(self.status.muscles or ()):
            raise InputError("The session's calibration changed its units between two bins.", "wrong_width")
        self._keep(counts)
        self._answered, self._running = self.next, True
        return emg.reshape(len(counts), -1).copy()

    def _keep(self, counts: np.ndarray) -> None:
        assert self.next is not None
        self.next += len(counts)
        kept = counts[-self._replay_bins :].copy()
        self._recent.append((self.next - len(kept), kept))
        while len(self._recent) > 1 and self._recent[1][0] <= self.next - self._replay_bins:
            self._recent.popleft()

    @property
    def _replay_bins(self) -> int:
        return max(MIN_REPLAY_BINS, math.ceil(REPLAY_S / (self.status.bin_size_s or 1)))

    def _catch_up(self, link: Link, counts: np.ndarray, sent: bool, deadline: float) -> None:
        """Ask where the service stands, and send it the recent bins that it lacks. `sent` says that `counts`
        may have reached it already."""
        place = self._locate(link, deadline)
        if self.next is None or not (self._running or sent):
            self.next = self._answered = place
        if (units := self.status.units) not in (None, counts.shape[1]):
            raise InputError(
                f"Each bin must hold {units} counts, one per unit, but these hold {counts.shape[1]}. "
                "Rows are bins and columns are units.",
                "wrong_width",
            )
        if sent and place == self.next + len(counts):
            if len(counts) <= REPEAT_BINS:
                return
            place = self._reset(link, deadline)
        if place > self.next:
            raise ConflictError(
                f"The service is at bin {place} of this session, and this client at {self.next}. Give each "
                "client a session of its own, or call reset().",
                "start_mismatch",
                expected=place,
            )
        lost, replayed = place < self._answered, 0
        for start, run in self._runs(place, counts.shape[1]):
            self._exchange(link, start, run, deadline)
            place, replayed = start + len(run), replayed + len(run)
        self._answered = place
        if lost:
            self.recoveries += 1
            logger.warning(
                "The service lost its place in session %s, as after a restart. Replayed the last %d bins.",
                *(self._id, replayed),
            )

    def _reset(self, link: Link, deadline: float) -> int:
        """Clear a state that is of no use, so that the recent bins can rebuild it."""
        wait_s = max(deadline - time.monotonic(), 1e-3) if link == "socket" else self._transport.timeout_s
        with suppress(NotFoundError):
            self._transport.once("POST", f"/sessions/{self._id}/reset", timeout=wait_s)
        return self._locate(link, deadline)

    def _runs(self, first: int, units: int) -> Iterator[tuple[int, np.ndarray]]:
        """The kept bins from number `first` on, in runs without a gap that each fit a frame."""
        kept = [(start, bins) for start, bins in self._recent if bins.shape[1] == units]
        if not kept:
            return
        numbers = np.concatenate([np.arange(start, start + len(bins)) for start, bins in kept])
        wanted = np.flatnonzero(numbers >= first)[-self._replay_bins :]
        counts = np.concatenate([bins for _, bins in kept])
        for run in np.split(wanted, np.flatnonzero(np.diff(numbers[wanted]) > 1) + 1):
            for offset in range(0, len(run), REPEAT_BINS):
                yield int(numbers[run[offset]]), counts[run[offset : offset + REPEAT_BINS]]
