"""The sessions of one replica: decoding their bins in order, and changing their calibrations."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from starlette.requests import HTTPConnection

from app.decoding import bulk
from app.decoding.calibrations import Calibrations
from app.decoding.queries import LiveQuery
from app.decoding.runner import Runner
from app.decoding.scheduler import LoopLag, Turns
from app.decoding.served import Served
from app.settings import Settings
from app.workers import Workers
from cortexserve.errors import (
    ConflictError,
    InputError,
    LimitError,
    NotFoundError,
    OverloadedError,
    UnavailableError,
)
from cortexserve.recording.record.writer import Writer
from cortexserve.wire import limits
from cortexserve.wire.decoding import Decoded
from models.emg.calibration.files import Fit
from models.emg.record import Tape
from models.emg.session import Session

logger = logging.getLogger(__name__)

# After a gap or a pause this long the session may have been at another replica, and recalibrated there.
AWAY_S = 5.0
# How long a session that is already here waits for the database before it goes on with what it has.
PATIENCE_S = 0.25


class Sessions:
    """A request changes a session only at its very end, so a refused or cancelled one leaves no trace.

    Bins take turns among themselves, and so do changes of calibration. A change takes the bins' turn only
    for the moment of taking effect, so that fitting and storing it never hold up live bins.
    """

    def __init__(
        self, runners: Mapping[str, Runner], calibrations: Calibrations, workers: Workers, settings: Settings
    ) -> None:
        self.here: dict[str, Served] = {}
        self.runners, self.calibrations = runners, calibrations
        self.workers, self.settings = workers, settings
        self.records = Writer(settings.record, logger) if settings.record else None
        self.loop, self._bins, self._changes = LoopLag(), Turns(), Turns()
        self._reread_at: dict[str, float] = {}

    def runner(self, decoder: str | None) -> Runner:
        """That of the named decoder, or else of the first."""
        if decoder is None:
            return next(iter(self.runners.values()))
        if decoder not in self.runners:
            raise InputError(
                f"decoder must be one of those served: {', '.join(self.runners)}.", "unknown_decoder"
            )
        return self.runners[decoder]

    def in_step(self, query: LiveQuery, start: int | None) -> Served | None:
        """The session, if bins from `start` on may be decoded in it at once."""
        served = self.here.get(query.session_id)
        if served is None or served.name in self._bins or self._must_begin(query, served, start):
            return None
        on_its_decoder = query.decoder in (None, served.session.decoder.name)
        return served if on_its_decoder and start in (None, served.session.next) else None

    async def decode(
        self, query: LiveQuery, spikes: np.ndarray, start: int | None, write: Callable[[Decoded], Any]
    ) -> Any:
        """Decode uint8 counts, (bins, units) or flat as a frame holds them, and `write` the answer."""
        name, began = query.session_id, time.perf_counter()
        async with self._bins(name):
            served = self.here.get(name)
            if served and (answer := served.repeated(start, spikes)):
                return write(answer)
            if served is None or self._must_begin(query, served, start):
                served = await self._begin(query, served)
            start, spikes = self._on(query.decoder, served).admit(query, start, spikes)
            state = served.session.state
            if len(spikes) <= limits.REPEAT_BINS:
                step = await served.runner.live(state.calibration, state.hidden, spikes)
                written = write(served.take(start, spikes, step, began))
            else:
                written = await self._replay(served, start, spikes, write, began)
            self.here[name] = served
        return written

    async def _replay(
        self, served: Served, start: int, spikes: np.ndarray, write: Callable[[Decoded], Any], began: float
    ) -> Any:
        """A worker decodes many bins on a copy of the session, and writes their answer."""
        session, missed = served.session, start - served.session.next
        if len(spikes) > limits.DECODE_BINS or len(spikes) * len(session.muscles) > limits.DECODE_VALUES:
            raise LimitError(
                f"A request holds at most {limits.DECODE_BINS:,} bins, and its answer "
                f"{limits.DECODE_VALUES:,} values: split it."
            )
        copied = served.name, session.decoder.name, session.fit, session.state, spikes, start, missed
        session.state, written, kept = await self.workers.run(bulk.replay, *copied, write, bool(session.tape))
        if session.tape and kept is not None:
            session.tape.add(start, spikes, kept, session.state)
        session.next, served.last = start + len(spikes), None
        served.count(len(spikes), missed, began)
        return written

    async def _begin(self, query: LiveQuery, served: Served | None) -> Served:
        """The session to decode in, with its stored calibration, if bins may begin or go on there."""
        name = query.session_id
        if served is None:
            self._require_room(name)
            if self.loop.lag_s > self.loop.TICK_S:
                raise OverloadedError("This replica is too busy for another session: try later, or add one.")
            self._reread_at.pop(name, None)
        served = await (self._refreshed(served) if served else self.find(name, query.decoder))
        try:
            self._on(query.decoder, served).session.check_footing(query.reuse, query.uncalibrated)
        except ConflictError as error:
            with suppress(UnavailableError):
                if error.code == "not_calibrated" and await self.calibrations.is_for_other_weights(name):
                    error.text = (
                        f"The session's calibration is for other weights than those served. {error.text}"
                    )
                    error.fields["other_weights"] = True
            raise
        return served

    async def _refreshed(self, served: Served) -> Served:
        """A session that is here, under its stored calibration."""
        self._reread_at.pop(served.name, None)
        try:
            fit = await asyncio.wait_for(self.calibrations.get(served.name), PATIENCE_S)
        except (UnavailableError, OverloadedError, TimeoutError):
            self._reread_at.setdefault(served.name, time.monotonic() + AWAY_S)
            return served
        return self._switch(served.name, fit)

    def _must_begin(self, query: LiveQuery, served: Served, start: int | None) -> bool:
        """Whether its calibration may be outdated, or it has none and needs one."""
        now, expected = time.monotonic(), served.session.next
        away = (start or 0) > expected or expected == 0 or now - served.used_at > AWAY_S
        unfit = served.session.fit is None and not query.uncalibrated
        return away or unfit or now >= self._reread_at.get(served.name, math.inf)

    def _new(self, name: str, fit: Fit | None, decoder: str | None) -> Served:
        """Its footing is checked in `_begin`, by each request's own `reuse` and `uncalibrated`."""
        runner = self.runner(fit.report.decoder if fit else decoder)
        tape = Tape(self.records, name) if self.records else None
        session = Session(runner.decoder, fit and fit.lean(), reuse=True, uncalibrated=True, record=tape)
        return Served(name, session, runner)

    def _switch(self, name: str, fit: Fit | None) -> Served:
        """Put a session under another calibration, with the same bin count."""
        served = old = self.here.get(name)
        if old and _identity(old.session.fit) == _identity(fit):
            return old
        if served and (fit is None or fit.report.decoder == served.session.decoder.name):
            served.session.adopt(fit and fit.lean())
        else:
            served = self.here[name] = self._new(name, fit, None)
            if old:
                served.session.next, served.last = old.session.next, old.last
        if served.session.status().units is None:
            del self.here[name]
        return served

    def _on(self, decoder: str | None, served: Served) -> Served:
        if decoder is not None and self.runner(decoder).decoder is not served.session.decoder:
            raise ConflictError(
                f"This session is on the decoder {served.session.decoder.name}. Calibrate it on {decoder} to "
                "move it there, or use another session.",
                "wrong_decoder",
            )
        return served

    def _require_room(self, name: str) -> None:
        if name in self.here:
            return
        # Sessions that are still on their first request count too.
        arriving = {other for other in (*self._bins, *self._changes) if other not in self.here} - {name}
        if len(self.here) + len(arriving) >= self.settings.max_sessions:
            raise OverloadedError(
                f"This replica has its limit of {self.settings.max_sessions} sessions: delete one, or wait "
                "until idle ones expire.",
                "too_many_sessions",
            )

    async def find(self, name: str, decoder: str | None = None) -> Served:
        """The session as it is, or as it would begin. This creates nothing."""
        served = self.here.get(name) or self._new(name, await self.calibrations.get(name), decoder)
        return self._on(decoder, served)

    async def require(self, name: str) -> Served:
        served = await self.find(name)
        if not (served.session.fit or name in self.here):
            raise NotFoundError(
                "There is no such session here, and no calibration stored for it.", "no_session"
            )
        return served

    async def recalibrate(
        self, name: str, decoder: str | None, make: Callable[[str, Fit | None], Awaitable[Fit]]
    ) -> Fit:
        """`make` a fit from a decoder's name and the session's calibration on it, and adopt it if applied."""
        async with self._changes(name):
            self._require_room(name)
            stored = None
            with suppress(InputError):  # a damaged one must not block its own replacement
                stored = await self.calibrations.get(name)
            own = stored.report.decoder if stored else None
            if own is None and name in self.here:
                own = self.here[name].session.decoder.name
            decoder = self.runner(decoder or own).decoder.name
            fit = await make(decoder, stored if decoder == own else None)
            if fit.report.applied:
                await self.calibrations.put(name, fit, stored if decoder == own else None)
                async with self._bins(name, always=True):
                    self._switch(name, fit)
            outcome = {
                "session": name,
                "decoder": fit.report.decoder,
                "applied": fit.report.applied,
                "r2": fit.report.r2_after,
                "action": fit.report.action,
                "problems": [problem.code for problem in fit.report.problems],
            }
            # A run of learning is one event, as it is one entry of the history.
            routine = fit.continues(stored) or _identity(fit) == _identity(stored)
            logger.log(logging.DEBUG if routine else logging.INFO, "calibration", extra=outcome)
            return fit

    async def undo(self, name: str) -> Fit:
        async with self._changes(name):
            await self.require(name)
            fit = await self.calibrations.undo(name)
            async with self._bins(name, always=True):
                if name in self.here:
                    self._switch(name, fit)
            logger.info("calibration undone", extra={"session": name})
            return fit

    async def reset(self, name: str) -> Served:
        async with self._bins(name):
            if name in self.here:
                session = (await self._refreshed(self.here[name])).session
                if name in self.here:
                    self.here[name] = self._new(name, session.fit, session.decoder.name)
            return await self.require(name)

    async def delete(self, name: str) -> None:
        async with self._changes(name):
            was_stored = await self.calibrations.delete(name)
            async with self._bins(name, always=True):
                if self.here.pop(name, None) is None and not was_stored:
                    raise NotFoundError("There is no such session.", "no_session")
            logger.info("session deleted", extra={"session": name})

    def is_busy(self) -> bool:
        """Whether any bins are being decoded or wait their turn."""
        return bool(self._bins)

    async def follow(self) -> None:
        """Note calibrations that other replicas change: an open socket stays here when its session moves."""
        async for changed in self.calibrations.changes():
            for name in [*self.here, *self._bins] if changed is None else [changed]:
                self._reread_at[name] = 0.0

    async def expire(self) -> None:
        """Drop idle sessions from memory, for as long as the service runs. Their calibrations stay stored."""
        while True:
            await asyncio.sleep(min(5.0, self.settings.idle_s / 2))
            idle = time.monotonic() - self.settings.idle_s
            for name in [name for name, served in self.here.items() if served.used_at < idle]:
                if name not in self._bins and name not in self._changes:
                    del self.here[name]
            for served in self.here.values():
                if served.name not in self._bins:
                    served.rest()
            here = {*self.here, *self._bins}
            self._reread_at = {name: at for name, at in self._reread_at.items() if name in here}

    def count(self, decoder: str) -> int:
        return sum(served.session.decoder.name == decoder for served in self.here.values())


def sessions_of(connection: HTTPConnection) -> Sessions:
    return connection.app.state.service.sessions


def _identity(fit: Fit | None) -> tuple[float, str | None] | None:
    return (fit.made_at, fit.report.decoder) if fit else None
