"""What someone who watches the service sees of its sessions: stored ones too, and why bins were refused."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from starlette.requests import HTTPConnection

from app.decoding.served import Served
from app.decoding.sessions import Sessions
from cortexserve.errors import CortexServeError, OverloadedError, UnavailableError, as_parameter
from cortexserve.wire.decoding import RefusedBins, SessionView

# Anyone can make up session ids, so only the latest refusals are kept.
MOST_REFUSALS = 1024


class Watch:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._refusals: dict[str, tuple[float, RefusedBins]] = {}

    def refused(self, name: str, error: Exception) -> None:
        if isinstance(error, CortexServeError):
            self.forget(name)
            refusal = RefusedBins(error.code, error.worded(as_parameter), datetime.now(UTC))
            self._refusals[name] = time.monotonic(), refusal
            if len(self._refusals) > MOST_REFUSALS:
                self.forget(next(iter(self._refusals)))

    def forget(self, name: str) -> None:
        self._refusals.pop(name, None)

    def view(self, served: Served, recent: int = 0) -> SessionView:
        here = served.name in self._sessions.here
        return replace(served.view(recent), in_memory=here, refusal=self._refusal(served.name))

    async def views(self, refused: bool) -> list[SessionView]:
        """Those in memory in full, and the names of the stored ones and perhaps of the `refused`."""
        views = {}
        with suppress(UnavailableError, OverloadedError):  # the running ones matter most in an outage
            for name, decoder in (await self._sessions.calibrations.names()).items():
                views[name] = self._absent(name, decoder, calibrated=True)
        for name in set(self._refusals) - set(views) if refused else ():
            if self._refusal(name):
                views[name] = self._absent(name, None, calibrated=False)
        for served in list(self._sessions.here.values()):
            views[served.name] = self.view(served)
            await asyncio.sleep(0)  # a long list must not hold up live bins
        return [views[name] for name in sorted(views)]

    def _absent(self, name: str, decoder: str | None, calibrated: bool) -> SessionView:
        refusal = self._refusal(name)
        return SessionView(decoder, calibrated=calibrated, session_id=name, in_memory=False, refusal=refusal)

    def _refusal(self, name: str) -> RefusedBins | None:
        """The last one, unless the session has taken bins or a calibration since, or it is long past."""
        if name not in self._refusals:
            return None
        (at, refusal), served = self._refusals[name], self._sessions.here.get(name)
        fit = served.session.fit if served else None
        if (served and served.used_at > at) or (fit and fit.made_at > refusal.at.timestamp()):
            return None
        return refusal if time.monotonic() - at < self._sessions.settings.idle_s else None


def watch_of(connection: HTTPConnection) -> Watch:
    return connection.app.state.service.watch
