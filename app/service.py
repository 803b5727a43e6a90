"""Everything that one replica holds, put together."""

import asyncio
import gc
import logging
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import HTTPConnection
from threadpoolctl import threadpool_limits

from app import metrics
from app.decoding.runner import Runner
from app.decoding.scheduler import Lane, LoopWatch
from app.decoding.sessions import Decoding
from app.http.gate import Memory
from app.settings import Settings
from app.store.database import Store
from models.connectome.loading import load_connectome_model
from models.devices import choose_device
from models.emg.decoders.loading import load_decoder

logger = logging.getLogger(__name__)

# How long a bulk thread may keep the interpreter while a live bin waits. Python's default is 5 ms,
# and a bin asks for it back after each of its matrix products.
SWITCH_INTERVAL_S = 0.0001


class Service:
    """Building it loads the models, captures their CUDA graphs and opens the database, or fails clearly.

    `bulk` runs calibrations and replays. `connectome_lane` is the one thread that uses `connectome`.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings, self.memory = settings, Memory()
        device = choose_device(settings.device)
        decoder = load_decoder(settings.decoder, device)
        self.connectome = load_connectome_model(settings.connectome, device)
        self.store = Store(settings.database_url)
        # numpy's products here are small, and its idle threads would spin on the core that live bins need.
        self._thread_limits = threadpool_limits(1, "blas")
        self.runner = Runner(decoder, settings.max_lag_s)
        self.bulk, self.connectome_lane = Lane("calibration and replay", 2), Lane("the connectome model", 1)
        self.watch = LoopWatch()
        self.decoding = Decoding(self.runner, self.store, self.bulk, self.watch, settings)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        speed = self.runner.speed()
        names = {"decoder": self.runner.decoder.name, "connectome": self.connectome.name}
        logger.log(
            logging.INFO if speed["real_time"] else logging.WARNING, "models loaded", extra=names | speed
        )
        metrics.SESSIONS.set_function(lambda: len(self.decoding.sessions))
        metrics.LOOP_LAG_SECONDS.set_function(lambda: self.watch.lag_s)
        interval = sys.getswitchinterval()
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        # A full collection over torch's million objects would stall every stream for many bins.
        gc.freeze()
        forever = self.watch.run(), self.decoding.expire(), self.decoding.follow()
        chores = [asyncio.create_task(chore) for chore in forever]
        try:
            yield
        finally:
            for chore in chores:
                chore.cancel()
            for part in (self.runner, self.bulk, self.connectome_lane, self.store):
                part.close()
            gc.unfreeze()
            sys.setswitchinterval(interval)
            self._thread_limits.restore_original_limits()


def service_of(connection: HTTPConnection) -> Service:
    return connection.app.state.service
