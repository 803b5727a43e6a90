import asyncio
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from app.decoding.runner import Runner
from app.decoding.scheduler import Batcher, Turns
from app.decoding.served import Served
from cortexserve.errors import OverloadedError
from models.emg import Session
from models.emg.decoder import Layout
from models.emg.decoders.stream import StreamSizes
from tests.support.decoders import day, tiny_decoder


@pytest.mark.parametrize("threaded", [False, True])
def test_waiting_jobs_of_a_kind_go_together_and_one_failure_stays_alone(threaded):
    batches = []

    def invert(jobs):
        batches.append(list(jobs))
        return [1 / job for job in jobs]

    async def main():
        batcher = Batcher(
            invert, ThreadPoolExecutor(1) if threaded else None, largest=3, room=6, record=lambda *_: None
        )
        jobs = [1, -1, 2, 4, 0, 5, 9]
        return await asyncio.gather(
            *(batcher.submit(job, job < 0, 1) for job in jobs), return_exceptions=True
        )

    results = asyncio.run(main())
    assert batches == [[1, 2, 4], [-1], [0, 5], [0], [5]]
    assert isinstance(results.pop(), OverloadedError)
    assert isinstance(results.pop(4), ZeroDivisionError)
    assert results == [1, -1, 0.5, 0.25, 0.2]


def test_turns_go_in_order_past_one_that_gave_up():
    order, turns = [], Turns()

    async def take(number):
        async with turns("a"):
            await asyncio.sleep(0)
            order.append(number)

    async def main():
        tasks = [asyncio.create_task(take(number)) for number in range(4)]
        await asyncio.sleep(0)
        tasks[1].cancel()
        await asyncio.wait(tasks)

    asyncio.run(main())
    assert order == [0, 2, 3] and not turns


def test_a_slow_decoder_runs_off_the_loop_says_so_and_lets_live_bins_past_a_longer_request():
    decoder, calls = tiny_decoder("stream"), []
    advance, decoder.slice_bins = decoder.advance, 10

    def slowly(states, inputs, layout):
        calls.append((threading.current_thread(), inputs.shape[1]))
        time.sleep(0.06)
        return advance(states, inputs, layout)

    decoder.advance = slowly
    runner, pooled, spikes = Runner(decoder, max_lag_s=0.5), decoder.uncalibrated, day().spikes
    assert not runner.describe()["real_time"] and "stream and linear keep up" in runner.describe()["warning"]
    calls.clear()

    async def main():
        fresh = decoder.start(pooled.layout)
        longer = asyncio.ensure_future(runner.live(pooled, fresh, spikes[:80]))
        while not calls:
            await asyncio.sleep(0.001)
        await runner.live(pooled, fresh, spikes[:1])
        await longer

    asyncio.run(main())
    threads, sizes = zip(*calls, strict=True)
    assert len(set(threads)) == 1 and threads[0] is not threading.current_thread()
    assert sizes.index(1) < len(sizes) - 1


def test_an_idle_session_holds_under_64_kb():
    layout = Layout(96, tuple(map(str, range(16))), 0.02)
    decoder = tiny_decoder("stream", layout=layout, sizes=StreamSizes())
    pooled, spikes = decoder.uncalibrated, np.ones((255, 96), np.uint8)
    Session(decoder, uncalibrated=True).decode(spikes)
    runner = Runner(decoder, 1)
    tracemalloc.start()
    served = Served("a", Session(decoder, uncalibrated=True), runner)
    served.session.decode(spikes)
    [step] = runner.now([(pooled, served.session.state.hidden, spikes[:1])], [0])
    served.take(255, spikes[:1], step, 0)
    del step
    served.used_at -= 61
    served.rest()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    own_calibration = sum(part.nbytes for part in vars(pooled.readout).values()) + 6 * 96 * 4
    assert held + own_calibration < 64 * 1024
