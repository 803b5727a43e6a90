"""Writing records behind the sessions' backs: a session only ever appends to a list in memory."""

import atexit
import logging
import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from cortexserve.errors import InputError
from cortexserve.recording.record.events import MAGIC, Began, Calibrated, Event, frame

WRITE_EVERY_S = 0.5
# Between files the writer rests for up to this long. Taken in one go, many would hold up live bins.
REST_S = 0.005
# What a kill may cost. A disk that holds bins up for longer is reported.
PROMISED_S = 2.0
# While the disk is slow or full, this much waits in memory: an hour or two of one session.
BACKLOG_BYTES = 64 * 2**20
EVENT_BYTES = 250  # what Python itself needs for one
EXIT_PATIENCE_S = 10.0


@dataclass(eq=False)
class File:
    """One record. The writer alone touches what follows `at`; `path` is set once the file exists."""

    began: Began
    label: str
    at: float = field(default_factory=time.time)
    path: Path | None = None
    events: deque[Event | Callable[[], Event]] = field(default_factory=deque)
    in_force: list[Calibrated] = field(default_factory=list)
    unwritten: deque[bytes] = field(default_factory=deque)
    offset: int = 0  # how much of the first of those has been written
    added: int = 0
    written: int = 0


class Writer:
    """Appends to the records in one folder. It holds no file open, so their number has no limit.

    A write that fails is tried again, so nothing is lost unless the backlog fills before the disk is mended.
    """

    def __init__(self, folder: Path | str, logger: logging.Logger | None = None) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._logger = logger or logging.getLogger(__name__)
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise InputError(f"Records cannot be written in {folder}: {error.strerror}.") from None
        self.lost_bins = self.failures = self._added = self._written = 0
        self._waiting: dict[File, None] = {}  # a set that keeps its order
        self._error: str | None = None
        self._oldest: float | None = None
        self._wake, self._closed, self._passed = threading.Event(), threading.Event(), threading.Condition()
        for work in (self._write_forever, self._watch_forever):
            threading.Thread(target=work, name="records", daemon=True).start()
        atexit.register(self.close)

    @property
    def is_full(self) -> bool:
        return self._added - self._written > BACKLOG_BYTES

    def add(self, file: File, event: Event | Callable[[], Event], size: int) -> None:
        """An event that takes work to make can be given as a function. `size` is about its bytes."""
        self._added += size + EVENT_BYTES
        file.events.append(event)
        file.added += size + EVENT_BYTES
        self._waiting[file] = None

    def lag_s(self) -> float:
        """How long the oldest event that is not on the disk has been waiting for it."""
        oldest = self._oldest
        return 0.0 if oldest is None else time.monotonic() - oldest

    def problem(self) -> str | None:
        if self._error:
            cause = f"The record cannot be written: {self._error}."
        elif self.lag_s() > PROMISED_S - WRITE_EVERY_S or self.is_full:
            cause = "The disk is too slow for the record."
        else:
            return None
        return f"{cause} New bins {'are left out of it' if self.is_full else 'wait in memory'}."

    def flush(self, patience_s: float = EXIT_PATIENCE_S) -> bool:
        """Whether all that has been added so far reached the files in that time."""
        target, failures = self._added, self.failures
        with self._passed:
            self._wake.set()
            self._passed.wait_for(lambda: self._written >= target or self.failures > failures + 1, patience_s)
        return self._written >= target

    def close(self) -> None:
        atexit.unregister(self.close)
        if not self.flush():
            self._logger.error("The end of the records is lost. %s", self.problem())
        self._closed.set()
        self._wake.set()

    def _watch_forever(self) -> None:
        """In a thread of its own, since the one that writes may be stuck in the disk."""
        told, lost = None, 0
        while not self._closed.wait(WRITE_EVERY_S / 2):
            if (problem := self.problem()) and problem != told:
                self._logger.warning(problem)
            elif not problem and (told or lost != self.lost_bins):
                self._logger.warning("The records have caught up, less %d bins.", self.lost_bins - lost)
                lost = self.lost_bins
            told = problem

    def _write_forever(self) -> None:
        while not self._closed.is_set():
            awaited = self._wake.wait(WRITE_EVERY_S)
            self._wake.clear()
            files, error = list(self._waiting), None
            self._oldest = self._oldest or time.monotonic()
            for number, file in enumerate(files):
                if number and not awaited:
                    self._wake.wait(min(REST_S, WRITE_EVERY_S / 2 / len(files)))
                try:
                    self._write(file)
                except OSError as failure:
                    error = failure.strerror or type(failure).__name__
                    self._waiting[file] = None
            self._error, self._oldest = error, self._oldest if error else None
            self.failures += bool(error)
            with self._passed:
                self._passed.notify_all()

    def _write(self, file: File) -> None:
        del self._waiting[file]  # first, so that an event which comes meanwhile queues it again
        added, waiting = file.added, [file.events.popleft() for _ in range(len(file.events))]
        if events := [event() if callable(event) else event for event in waiting]:
            file.unwritten.append(frame(events))
        in_force = [event for event in events if isinstance(event, Calibrated)][-1:]
        try:
            if file.unwritten:
                self._append(file)
        finally:
            file.in_force = in_force or file.in_force
        self._written += added - file.written
        file.written = added

    def _append(self, file: File) -> None:
        descriptor = self._open(file)
        try:
            while file.unwritten:
                file.offset += os.write(descriptor, memoryview(file.unwritten[0])[file.offset :])
                if file.offset == len(file.unwritten[0]):
                    file.unwritten.popleft()
                    file.offset = 0
        finally:
            os.close(descriptor)

    def _open(self, file: File) -> int:
        flags = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)
        if file.path:
            with suppress(FileNotFoundError):  # If it was moved away, the stream goes on in a new one.
                return os.open(file.path, flags)
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        at = datetime.fromtimestamp(time.time() if file.path else file.at, UTC)
        for number in count(1):
            path = self.folder / f"{at:%Y%m%dT%H%M%SZ}_{file.label}{f'_{number}' * (number > 1)}.record"
            with suppress(FileExistsError):
                descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o600)
                break
        if not file.unwritten[0].startswith(MAGIC):
            file.unwritten.appendleft(MAGIC + frame([file.began, *(file.in_force if file.path else [])]))
        file.path, file.offset = path, 0
        return descriptor
