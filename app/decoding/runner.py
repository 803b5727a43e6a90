"""The owner of one decoder in the serving process: it times the decoder, and decides where its steps run."""

import asyncio
import math
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from app.decoding.scheduler import Batcher
from app.decoding.simulated import layout_for
from app.metrics import DecoderMetrics
from models.emg.decoder import Calibration, Decoder
from models.emg.decoding import Step, decode_batch, slices

# A step this quick costs less on the event loop than the trip to a thread and back.
ON_LOOP_UNDER_S = 0.001
# A longer request goes in slices, between which other sessions' bins get through.
LIVE_BINS = 32
MIN_ROOM = 16
# A decoder that has answered nothing for this long is not ready.
PATIENCE_S = 2.0

Job = tuple[Calibration, np.ndarray, np.ndarray]


class Runner:
    def __init__(self, decoder: Decoder, max_lag_s: float) -> None:
        self.decoder, self.metrics = decoder, DecoderMetrics(decoder.name)
        self._layout = layout_for(decoder)
        inputs = np.random.default_rng(0).random((1, 1, self._layout.units), np.float32)
        self._trial = decoder.start(self._layout)[None], inputs, self._layout
        self._answered_at = -math.inf
        self.step_s = self._time_step()
        self.on_loop = self.step_s < ON_LOOP_UNDER_S and decoder.description["device"] == "cpu"
        self._device = None if self.on_loop else ThreadPoolExecutor(1, "decoder")
        self._live_bins = min(LIVE_BINS, decoder.slice_bins)
        room = max(MIN_ROOM, round(max_lag_s / self.step_s))
        self._batcher = Batcher(
            self._decode, self._device, decoder.slice_bins, room, self.metrics.count_batch
        )

    def now(self, jobs: Sequence[Job], arrivals: Sequence[float]) -> list[Step]:
        """Take sessions of one layout through equally few bins, if the decoder runs `on_loop`."""
        began = time.perf_counter()
        steps = self._decode(jobs)
        self.metrics.count_batch(arrivals, began, time.perf_counter())
        return steps

    async def live(self, calibration: Calibration, hidden: np.ndarray, spikes: np.ndarray) -> Step:
        """Take bins through the decoder in slices, each in a batch with whatever others are waiting."""
        parts: list[list[np.ndarray]] = []
        for rows in slices(len(spikes), self._live_bins):
            bins = spikes[rows]
            kind = calibration.layout.shape, len(bins)
            hidden, *part = await self._batcher.submit((calibration, hidden, bins), kind, len(bins))
            parts.append(part)
        return Step(hidden, *map(np.concatenate, zip(*parts, strict=True)))

    async def is_ready(self) -> bool:
        """Whether the decoder has just answered, or else gets through a trial step in time."""
        if time.monotonic() - self._answered_at < PATIENCE_S:
            return True
        trial = asyncio.get_running_loop().run_in_executor(self._device, self.decoder.advance, *self._trial)
        try:
            await asyncio.wait_for(trial, PATIENCE_S + 10 * self.step_s)
        except Exception:
            return False
        return True

    def describe(self) -> dict[str, Any]:
        """The decoder and its timing at the start, for /models."""
        decoder, step_ms, bin_ms = self.decoder, self.step_s * 1000, self._layout.bin_size_s * 1000
        facts = {"name": decoder.name, "fingerprint": decoder.fingerprint, **decoder.description}
        facts |= {"needs_calibration": decoder.uncalibrated is None}
        facts |= {"step_ms": round(step_ms, 4), "real_time": step_ms < bin_ms}
        if not facts["real_time"]:
            facts["warning"] = (
                f"{decoder.name} takes {step_ms:.0f} ms a bin on this device, so it cannot keep up with "
                f"bins of {bin_ms:g} ms. stream and linear keep up on any CPU, and cortexfm on a GPU."
            )
        return facts

    def close(self) -> None:
        if self._device:
            self._device.shutdown(wait=False, cancel_futures=True)

    def _decode(self, jobs: Sequence[Job]) -> list[Step]:
        calibrations, hidden, spikes = zip(*jobs, strict=True)
        self._answered_at = -math.inf
        steps = decode_batch(self.decoder, calibrations, hidden, spikes)
        self._answered_at = time.monotonic()
        return steps

    def _time_step(self) -> float:
        """The median of 3 to 50 steps, within about half a second."""
        times: list[float] = []
        while len(times) < 3 or (len(times) < 50 and sum(times) < 0.5):
            began = time.perf_counter()
            self.decoder.advance(*self._trial)
            times.append(time.perf_counter() - began)
        return statistics.median(times)
