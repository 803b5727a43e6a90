"""The sessions of one replica: decoding their bins in order, and changing their calibrations."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from app import metrics
from app.decoding.live import Answer, Fit, Session
from app.decoding.runner import Runner
from app.decoding.scheduler import Lane, LoopWatch, Turns
from app.settings import Settings
from app.store.database import Store
from cortexserve.errors import (
    ConflictError,
    InputError,
    LimitError,
    NotFoundError,
    OverloadedError,
    UnavailableError,
)
from cortexserve.wire import limits
from models.emg.calibration.files import dump_calibration, load_calibration
from models.emg.decoding import check_width, decode
from models.emg.drift import DriftMonitor

logger = logging.getLogger(__name__)

# After a gap or a pause this long the session may have been at another replica, and recalibrated there.
AWAY_S = 5.0
# How long a session that is already here waits for the database before it goes on with what it has.
PATIENCE_S = 0.25


class Decoding:
    """A request changes a session only at its very end, so a refused one leaves no trace.

    Bins take turns among themselves, and so do changes of calibration. A change takes the bins' turn only
    for the moment of taking effect, so that fitting and storing it never hold up the stream.
    """

    def __init__(
        self, runner: Runner, store: Store, bulk: Lane, watch: LoopWatch, settings: Settings
    ) -> None:
        self.sessions: dict[str, Session] = {}
        self._runner, self._store, self._bulk, self._watch = runner, store, bulk, watch
        self._decoder, self._settings = runner.decoder, settings
        self._bins, self._changes = Turns(), Turns()
        self._refused_as_stale: dict[str, float] = {}
        self._reread_at: dict[str, float] = {}

    async def decode(
        self, name: str, spikes: np.ndarray, start: int | None, over_gaps: bool, reuse: bool
    ) -> Answer:
        """Decode uint8 counts: (bins, units), or flat as a frame holds them."""
        began = time.perf_counter()
        async with self._bins(name):
            session = self.sessions.get(name)
            if session and (answer := session.repeated(start, spikes)):
                return answer
            if session is None or self._may_be_outdated(name, session, start):
                session = await self._begin(name, session, start, over_gaps, reuse)
            start = session.place(start, over_gaps)
            calibration = session.calibration
            if spikes.ndim == 1:
                spikes = spikes.reshape(
                    -1, spikes.size if spikes.size % calibration.width else calibration.width
                )
            check_width(calibration, spikes)
            if len(spikes) <= self._runner.live_bins:
                state, emg = await self._runner.live(calibration, session.state, spikes)
                session.monitor.observe(spikes)
            else:
                state, emg, session.monitor = await self._bulk.run(self._replay, session, spikes)
            answer = session.commit(start, spikes, state, emg)
            self.sessions[name] = session
        session.latency_s = time.perf_counter() - began
        _count(answer, late=session.latency_s > len(spikes) * calibration.layout.bin_size_s)
        return answer

    def _replay(self, session: Session, spikes: np.ndarray) -> tuple[np.ndarray, np.ndarray, DriftMonitor]:
        bins, muscles = len(spikes), len(session.calibration.layout.muscles)
        if bins > limits.DECODE_BINS or bins * muscles > limits.DECODE_VALUES:
            raise LimitError(
                f"A request holds at most {limits.DECODE_BINS:,} bins, and its answer "
                f"{limits.DECODE_VALUES:,} values: split it."
            )
        monitor = session.monitor.copy()
        monitor.observe(spikes)
        return *decode(self._runner.shared, session.calibration, spikes, session.state), monitor

    async def _begin(
        self, name: str, session: Session | None, start: int | None, over_gaps: bool, reuse: bool
    ) -> Session:
        """The session to decode in, with its stored calibration, if a stream may begin or go on there."""
        if session is None:
            self._require_room(name)
            if self._watch.lag_s > self._watch.TICK_S:
                raise OverloadedError("This replica is too busy for another session: try later, or add one.")
        session = await self._refreshed(name, session)
        if session is None:
            raise ConflictError(
                f"{self._decoder.name} decodes only after a calibration: POST /calibrate first.",
                "not_calibrated",
            )
        first = session.place(start, over_gaps)
        stale = session.fit and time.time() - session.fit.made_at > limits.STALE_AFTER_S
        # A live rig goes on to bin 1 after bin 0 is refused, which must not pass for a stream on the move.
        if stale and not reuse and session.next == 0 and (first == 0 or name in self._refused_as_stale):
            self._refused_as_stale[name] = time.monotonic()
            raise ConflictError(
                "This session's calibration is over 12 hours old, and an old one can be worse than none. "
                "Calibrate again, or pass reuse=true.",
                "calibration_stale",
            )
        self._refused_as_stale.pop(name, None)
        return session

    async def _refreshed(self, name: str, session: Session | None) -> Session | None:
        """`session` with the stored calibration. None if there is nothing to decode with."""
        self._reread_at.pop(name, None)
        if session is None:
            return self._new(await self.stored(name))
        try:
            fit = await asyncio.wait_for(self.stored(name), PATIENCE_S)
        except (UnavailableError, OverloadedError, TimeoutError):
            self._reread_at.setdefault(name, time.monotonic() + AWAY_S)
            return session
        return self._keep(name, self._switched(session, fit))

    def _may_be_outdated(self, name: str, session: Session, start: int | None) -> bool:
        now, gap = time.monotonic(), start is not None and start > session.next
        away = gap or session.next == 0 or now - session.used_at > AWAY_S
        return away or now >= self._reread_at.get(name, math.inf)

    def _keep(self, name: str, session: Session | None) -> Session | None:
        if session:
            self.sessions[name] = session
        else:
            self.sessions.pop(name, None)
        return session

    def _new(self, fit: Fit | None) -> Session | None:
        calibration = fit.calibration if fit else self._decoder.uncalibrated
        return Session(fit, calibration, self._decoder.start(calibration.layout)) if calibration else None

    def _switched(self, session: Session | None, fit: Fit | None) -> Session | None:
        """The session under another calibration: a fresh state, and the same bin count."""
        if session and (session.fit and session.fit.made_at) == (fit and fit.made_at):
            return session
        fresh = self._new(fit)
        return replace(fresh, next=session.next, last=session.last) if fresh and session else fresh

    def _require_room(self, name: str) -> None:
        if name in self.sessions:
            return
        # Sessions that are still on their first request count too.
        arriving = {other for other in (*self._bins, *self._changes) if other not in self.sessions} - {name}
        if len(self.sessions) + len(arriving) >= self._settings.max_sessions:
            raise OverloadedError(
                f"This replica has its limit of {self._settings.max_sessions} sessions: delete one, or wait "
                "until idle ones expire.",
                "too_many_sessions",
            )

    async def stored(self, name: str) -> Fit | None:
        data = await self._store.calibrations.get(self._decoder.fingerprint, name)
        return Fit(*load_calibration(self._decoder, data)) if data else None

    async def find(self, name: str) -> Session | None:
        """The session as it is, or as it would begin. This creates nothing."""
        return self.sessions.get(name) or self._new(await self.stored(name))

    async def require(self, name: str) -> Session:
        session = await self.find(name)
        if session is None or not (session.fit or name in self.sessions):
            raise NotFoundError(
                "There is no such session here, and no calibration stored for it.", "no_session"
            )
        return session

    async def recalibrate(
        self, name: str, make: Callable[[Fit | None], tuple[Fit, bool]]
    ) -> tuple[Fit, bool]:
        """Run `make` on the present calibration as bulk work, and adopt its result if it says to."""
        async with self._changes(name):
            self._require_room(name)
            previous = None
            with suppress(InputError):  # a damaged one must not block its own replacement
                previous = await self.stored(name)
            fit, adopt = await self._bulk.run(make, previous)
            if adopt:
                data = dump_calibration(self._decoder, *fit)
                await self._store.calibrations.put(self._decoder.fingerprint, name, data)
                async with self._bins(name, always=True):
                    self._keep(name, self._switched(self.sessions.get(name), fit))
            logger.info("calibration", extra={"session": name, "applied": adopt, "r2": fit.report.r2_after})
            return fit, adopt

    async def reset(self, name: str) -> Session:
        async with self._bins(name):
            if name in self.sessions and (session := await self._refreshed(name, self.sessions[name])):
                self._keep(name, self._new(session.fit))
            return await self.require(name)

    async def delete(self, name: str) -> None:
        async with self._changes(name):
            was_stored = await self._store.calibrations.delete(self._decoder.fingerprint, name)
            async with self._bins(name, always=True):
                if self.sessions.pop(name, None) is None and not was_stored:
                    raise NotFoundError("There is no such session.", "no_session")
            logger.info("session deleted", extra={"session": name})

    def is_busy(self) -> bool:
        """Whether any bins are being decoded or wait their turn."""
        return any(self._bins)

    async def follow(self) -> None:
        """Note calibrations that other replicas change: an open socket stays here when its session moves."""
        async for changed in self._store.calibrations.changes():
            for name in [*self.sessions, *self._bins] if changed is None else [changed]:
                self._reread_at[name] = 0.0

    async def expire(self) -> None:
        """Drop idle sessions from memory, for as long as the service runs. Their calibrations stay stored."""
        while True:
            await asyncio.sleep(min(5.0, self._settings.idle_s / 2))
            idle = time.monotonic() - self._settings.idle_s
            for name in [name for name, session in self.sessions.items() if session.used_at < idle]:
                if name not in self._bins and name not in self._changes:
                    del self.sessions[name]
            self._refused_as_stale = {name: at for name, at in self._refused_as_stale.items() if at >= idle}
            here = {*self.sessions, *self._bins}
            self._reread_at = {name: at for name, at in self._reread_at.items() if name in here}


def _count(answer: Answer, late: bool) -> None:
    metrics.BINS.inc(len(answer.emg))
    if late:
        metrics.LATE_BINS.inc(len(answer.emg))
    if answer.missed:
        metrics.MISSED_BINS.inc(answer.missed)
