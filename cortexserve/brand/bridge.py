"""Bins from one Redis stream, and their EMG to another."""

import logging
import math
import time
from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from cortexserve.brand.format import Format
from cortexserve.client import Session
from cortexserve.counts import MAX_COUNT, as_counts
from cortexserve.errors import InputError, OverloadedError, UnavailableError
from cortexserve.wire.limits import FEEDBACK_S, REPEAT_BINS

logger = logging.getLogger(__name__)

BLOCK_MS = 200
REDIS_TIMEOUT_S = 2.0
RECONNECT_S = 0.1
REPORT_EVERY_S = 2.0
# So long without an entry is worth a word, since a misspelt stream looks just like a silent one.
SILENCE_S = 5.0
# A longer jump in the index is a rig that has started afresh, not a run of lost bins.
LONGEST_GAP = 2**32


@dataclass
class Tally:
    """In the model's bins, but for `bad_entries`. `late` ones were written over a bin after they came.
    `dropped` ones came whole and got no output; `missed` ones never came whole."""

    written: int = 0
    late: int = 0
    dropped: int = 0
    missed: int = 0
    bad_entries: int = 0
    longest_lag_s: float = 0.0


class Bin(NamedTuple):
    """A bin of the model's size. `sync` and `came_s` (on Redis's clock) are those of its last entry."""

    counts: np.ndarray
    missed_before: int
    last_index: int
    sync: bytes | None
    came_s: float


class Summer:
    """Sums each `factor` consecutive entries. A bin that lacks one is missed: its counts would be too low."""

    def __init__(self, factor: int) -> None:
        self._factor = factor
        self._origin, self._last, self._next_bin = 0, -LONGEST_GAP - 1, 0
        self._parts: list[np.ndarray] = []

    def add(self, index: int, counts: np.ndarray) -> tuple[np.ndarray, int] | None:
        """The bin that this entry completes, if any, and how many bins were missed before it."""
        if not 0 < index - self._last <= LONGEST_GAP:
            self._origin, self._next_bin = index, 0
        number, place = divmod(index - self._origin, self._factor)
        if place == 0 or index != self._last + 1:
            self._parts = []
        self._last = index
        self._parts.append(counts)
        if len(self._parts) < self._factor:
            return None
        missed, self._next_bin = number - self._next_bin, number + 1
        return np.sum(self._parts, axis=0).clip(max=MAX_COUNT).astype(np.uint8), missed


def connect(url: str) -> redis.Redis:
    try:
        # No retries of the library's own: it could append an output twice.
        waits: dict[str, Any] = {"socket_timeout": REDIS_TIMEOUT_S, "socket_connect_timeout": REDIS_TIMEOUT_S}
        return redis.Redis.from_url(url, protocol=2, retry=Retry(NoBackoff(), 0), **waits)
    except ValueError:
        raise InputError("The Redis URL must be like redis://127.0.0.1:6379 or unix:///path.sock.") from None


def newest_entry(server: redis.Redis, stream: str) -> tuple[bytes, dict[bytes, bytes]]:
    """Its id and fields. For an empty stream, an id that comes before all others."""
    try:
        entries: Any = server.xrevrange(stream, count=1)
    except redis.RedisError as error:
        raise UnavailableError(
            f"Redis cannot be read: {error} Check that it runs, its URL, and that {stream} is a stream."
        ) from error
    return entries[0] if entries else (b"0-0", {})


def read_entry(
    fields: dict[bytes, bytes], form: Format, role: Literal["input", "feedback"], width: int
) -> tuple[int, np.ndarray]:
    """An entry's index, and its `width` values: one for each unit or, in feedback, for each muscle."""
    stream, field, dtype = (getattr(form, f"{role}_{part}") for part in ("stream", "field", "dtype"))
    samples, index = fields.get(field.encode()), fields.get(form.index_field.encode(), b"")
    if samples is None or len(index) != 8:
        raise InputError(
            f"Each entry of {stream} needs its values in {field!r} and a uint64 in {form.index_field!r}. "
            "Set the names of the rig's fields."
        )
    if len(samples) != width * np.dtype(dtype).itemsize:
        columns = "units" if role == "input" else "muscles"
        raise InputError(
            f"An entry holds {len(samples)} bytes, which is not the session's {width} {columns} as {dtype}. "
            f"Set the {role} dtype, or calibrate with the rig's {columns}."
        )
    return int.from_bytes(index, "little"), np.frombuffer(samples, dtype)


class Bridge:
    """Decodes the entries that come after its making. Every bin goes through the decoder, but EMG that is
    over `max_lag_s` old is not written: it would drive the rig by what the animal did a while ago."""

    def __init__(self, session: Session, server: redis.Redis, form: Format, max_lag_s: float = 0.5) -> None:
        self.session, self.server, self.form, self._max_lag_s = session, server, form, max_lag_s
        factor = session.bin_size_s * 1000 / form.input_bin_ms if form.input_bin_ms > 0 else 0
        if not 0.5 < factor < 1e4 or not math.isclose(factor, round(factor), rel_tol=1e-3):
            raise InputError(
                f"The model takes bins of {session.bin_size_s * 1000:g} ms, which is not a whole number of "
                f"the rig's bins of {form.input_bin_ms:g} ms. Bin, or calibrate, at a size that fits."
            )
        self.factor, self.tally = round(factor), Tally()
        self._summer, self._bin_size_s = Summer(self.factor), session.bin_size_s
        self._reported: dict[str, float] = {}
        self._has_read = self.stopped = False
        #: For each recent bin, the rig's index of its last entry and its number in the session.
        self.numbers: deque[tuple[int, int]] = deque(maxlen=math.ceil(2 * FEEDBACK_S / self._bin_size_s))
        self._last_id, _ = newest_entry(server, form.input_stream)

    def stop(self) -> None:
        """Safe in a signal handler. Setting an Event is not: the thread it interrupts may hold the lock."""
        self.stopped = True

    def run(self) -> None:
        """Until `stop` is called, through any outage of Redis or the service."""
        heard_at = time.monotonic()
        while not self.stopped:
            try:
                if self._turn():
                    heard_at = time.monotonic()
                elif time.monotonic() - heard_at > SILENCE_S:
                    heard_at = math.inf
                    logger.warning("No entries are coming on the stream %s.", self.form.input_stream)
            except (redis.ConnectionError, redis.TimeoutError) as error:
                self._report("Redis is away, and is being tried again: %s", error)
                time.sleep(RECONNECT_S)
            except redis.RedisError as error:
                raise UnavailableError(f"Redis refused the bridge: {error}") from error

    def _turn(self) -> bool:
        """Take all that is waiting in one step, which is how a backlog is caught up with."""
        with self.server.pipeline(transaction=False) as commands:
            commands.xread({self.form.input_stream: self._last_id}, REPEAT_BINS * self.factor, BLOCK_MS)
            commands.time()
            streams, (seconds, microseconds) = commands.execute()
        if not streams:
            return False
        # Entry ids are times on Redis's clock, which need not be this machine's.
        offset_s = seconds + microseconds / 1e6 - time.monotonic()
        entries = streams[0][1]
        self._last_id = entries[-1][0]
        bins = [whole for entry in entries if (whole := self._take(*entry))]
        starts = [row for row, whole in enumerate(bins) if row == 0 or whole.missed_before]
        for first, end in pairwise([*starts, len(bins)]):
            self._decode(bins[first:end], offset_s)
        return True

    def _take(self, entry_id: bytes, fields: dict[bytes, bytes]) -> Bin | None:
        try:
            index, values = read_entry(fields, self.form, "input", self.session.units)
            counts = as_counts(values)[0]
        except InputError as error:
            if not self._has_read:
                raise
            self.tally.bad_entries += 1
            self._report("An entry was left out: %s", error)
            return None
        self._has_read = True
        if (summed := self._summer.add(index, counts)) is None:
            return None
        came_s = int(entry_id.partition(b"-")[0]) / 1000
        return Bin(*summed, index, fields.get(self.form.sync_field.encode()), came_s)

    def _decode(self, run: list[Bin], offset_s: float) -> None:
        tally = self.tally
        if missed := run[0].missed_before:
            tally.missed += missed
            self.session.skip(missed)
            self._report("The rig's stream has gaps: %d bins missed so far.", tally.missed)
        tally.dropped += len(run)  # until they are written
        try:
            emg = self.session.step(np.array([whole.counts for whole in run]))
        except (UnavailableError, OverloadedError) as error:
            self._report("No EMG is being written: %s", error)
            return
        if self.form.feedback_stream:
            self.numbers.extend(
                (whole.last_index, n) for n, whole in enumerate(run, self.session.next - len(run))
            )
        lags = time.monotonic() + offset_s - np.array([whole.came_s for whole in run])
        fresh = np.flatnonzero(lags <= self._max_lag_s).tolist()
        self._write([(run[row], emg[row]) for row in fresh])
        tally.dropped -= len(fresh)
        tally.late += int((lags[fresh] > self._bin_size_s).sum())
        tally.longest_lag_s = max(tally.longest_lag_s, float(lags[0]))
        if lags[0] > min(self._bin_size_s, self._max_lag_s):
            message = "Behind the rig by %.0f ms: %d bins late and %d dropped so far."
            self._report(message, lags[0] * 1000, tally.late, tally.dropped)

    def _write(self, outputs: list[tuple[Bin, np.ndarray]]) -> None:
        form = self.form
        with self.server.pipeline(transaction=False) as commands:
            for number, (whole, emg) in enumerate(outputs, self.tally.written):
                fields: dict[Any, Any] = {
                    form.output_field: emg.astype(form.output_dtype).tobytes(),
                    form.index_field: number.to_bytes(8, "little"),
                    form.time_field: time.monotonic_ns().to_bytes(8, "little"),
                    "i_in": whole.last_index.to_bytes(8, "little"),
                }
                if whole.sync is not None:
                    fields[form.sync_field] = whole.sync
                commands.xadd(form.output_stream, fields)
            commands.execute()
        self.tally.written += len(outputs)

    def _report(self, message: str, *values: object) -> None:
        """Warn, but not of the same thing at every bin."""
        if time.monotonic() - self._reported.get(message, -math.inf) >= REPORT_EVERY_S:
            self._reported[message] = time.monotonic()
            logger.warning(message, *values)
