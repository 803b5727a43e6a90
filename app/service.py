"""Everything that one replica holds, put together."""

import asyncio
import gc
import logging
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import torch
from threadpoolctl import threadpool_limits

from app import metrics
from app.abide.serving import Connectomes
from app.decoding.bulk import start_workers
from app.decoding.calibrations import Calibrations
from app.decoding.express import Express
from app.decoding.runner import Runner
from app.decoding.sessions import Sessions
from app.decoding.watching import Watch
from app.http.gate import Memory
from app.settings import Settings
from app.store.database import Store
from cortexserve.errors import InputError
from models.devices import choose_device
from models.emg.decoder import Decoder
from models.emg.decoders.loading import load_decoder

logger = logging.getLogger(__name__)

# How long the database's threads may keep the interpreter while a live bin waits. Python's default is 5 ms,
# and a bin asks for it back after each of its kernels.
SWITCH_INTERVAL_S = 0.0001
# The collector stops live bins for about 1 ms for each 3,000 objects. So it takes few young ones at a time,
# though more than a batch makes, and seldom goes through all.
COLLECTOR_THRESHOLDS = 3000, 1, 200
LOGGED = ("model", "device", "step_ms", "real_time", "warning")


class Service:
    """Building it loads the models, captures their CUDA graphs and opens the database, or fails clearly."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.memory = settings, Memory()
        device = choose_device(settings.device)
        decoders = _load_decoders(settings, device)
        self.store = Store(settings.database_url)
        # numpy's products here are small, and its idle threads would spin on the core that live bins need.
        self._thread_limits = threadpool_limits(1, "blas")
        runners = {name: Runner(decoder, settings.max_lag_s) for name, decoder in decoders.items()}
        workers = start_workers(decoders, self.memory.require_room)
        self.sessions = Sessions(runners, Calibrations(self.store.calibrations, decoders), workers, settings)
        self.express, self.watch = Express(self.sessions), Watch(self.sessions)
        self.connectomes = Connectomes(settings, self.store.sites, self.memory)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        sessions, connectome = self.sessions, self.connectomes.description["name"]
        metrics.SESSIONS.clear()
        for name, runner in sessions.runners.items():
            facts = {key: value for key, value in runner.describe().items() if key in LOGGED}
            level = logging.INFO if facts["real_time"] else logging.WARNING
            logger.log(level, "models loaded", extra={"decoder": name, "connectome": connectome, **facts})
            metrics.SESSIONS.labels(name).set_function(partial(sessions.count, name))
        metrics.LOOP_LAG_SECONDS.set_function(lambda: sessions.loop.lag_s)
        metrics.watch_records(sessions.records)
        interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        # A full collection over torch's million objects would make many bins late.
        gc.freeze()
        gc.set_threshold(*COLLECTOR_THRESHOLDS)
        forever = sessions.loop.run(), sessions.expire(), sessions.follow()
        chores = [asyncio.create_task(chore) for chore in forever]
        try:
            yield
        finally:
            for chore in chores:
                chore.cancel()
            for runner in sessions.runners.values():
                runner.close()
            for part in (sessions.workers, self.connectomes, self.store):
                part.close()
            if sessions.records:
                sessions.records.close()
            gc.unfreeze()
            gc.set_threshold(*thresholds)
            sys.setswitchinterval(interval)
            self._thread_limits.restore_original_limits()


def _load_decoders(settings: Settings, device: torch.device) -> dict[str, Decoder]:
    """By name. One that was given none goes by its kind."""
    decoders = {}
    for name, source in settings.decoder_sources():
        decoder = load_decoder(source, device)
        decoder.name = name or decoder.name
        if decoder.name in decoders:
            raise InputError(f"Two decoders are named {decoder.name}: give each its own, as NAME=SOURCE.")
        decoders[decoder.name] = decoder
    return decoders
