import asyncio
import multiprocessing
import subprocess
import sys
import threading
from contextlib import closing

import numpy as np
import psutil
import pytest

from app.workers import Workers
from cortexserve.errors import InputError, UnavailableError
from tests.support import jobs
from tests.support.processes import wait_until
from tests.support.service import ROOT


def in_pool(use, count=1):
    with closing(Workers("a test", dict, count)) as workers:
        return asyncio.run(use(workers))


async def hanging(workers, note):
    job = asyncio.create_task(workers.run(jobs.hang, note))
    await asyncio.to_thread(wait_until, note.exists)
    return job, psutil.Process(int(note.read_text()))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("spawned", [False, True])
def test_results_and_errors_come_back_whole(spawned, monkeypatch):
    if spawned:  # as on Windows and macOS
        monkeypatch.setattr("app.workers.PROCESSES", multiprocessing.get_context("spawn"))
    array = np.random.default_rng(0).random((500, 300))

    async def use(workers):
        with pytest.raises(InputError, match="pass thing=3") as refusal:
            await workers.run(jobs.refuse)
        assert (refusal.value.code, refusal.value.fields) == ("no_thing", {"expected": 4})
        return await workers.run(jobs.join, array, array.tobytes())

    loaded, same, data = in_pool(use)
    assert loaded == {} and (same == array).all() and data == array.tobytes()


def test_a_job_that_is_only_half_sent_does_not_spoil_the_next():
    async def use(workers):
        with pytest.raises(TypeError, match="pickle"):
            await workers.run(jobs.join, bytes(2**20), threading.Lock())
        return await workers.run(jobs.join, 1, 2)

    assert list(in_pool(use)) == [{}, 1, 2]


def test_a_load_that_fails_stops_the_start():
    with pytest.raises(InputError, match="No such thing"):
        Workers("a test", jobs.refuse, 1)


def test_a_worker_that_is_killed_or_out_of_memory_gives_503_and_is_replaced(tmp_path):
    async def use(workers):
        job, process = await hanging(workers, tmp_path / "pid")
        process.kill()
        for lost in (job, workers.run(jobs.exhaust)):
            with pytest.raises(UnavailableError, match="killed or ran out of memory"):
                await lost
        idle = psutil.Process(await workers.run(jobs.pid))
        idle.kill()
        await asyncio.to_thread(wait_until, lambda: not idle.is_running())
        assert await workers.run(jobs.pid) not in (process.pid, idle.pid)

    in_pool(use)


def test_short_work_passes_long_work_and_cancelling_stops_that(tmp_path):
    async def use(workers):
        job, process = await hanging(workers, tmp_path / "pid")
        assert await workers.run(jobs.pid) != process.pid
        job.cancel()
        await asyncio.to_thread(wait_until, lambda: has_ended(process))
        assert await asyncio.gather(*(workers.run(jobs.join, n) for n in range(3))) == [
            ({}, n) for n in range(3)
        ]

    in_pool(use, count=2)


def test_a_script_with_no_main_guard_runs_once_and_its_busy_worker_ends_with_it(tmp_path):
    script, note = tmp_path / "script.py", tmp_path / "pid"
    script.write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r}); print('ran', flush=True)\n"
        "from app.workers import Workers; from tests.support import jobs\n"
        f"Workers('a test', dict, 1).call(jobs.hang, {str(note)!r})\n"
    )
    service = subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True)
    wait_until(note.exists)
    worker = psutil.Process(int(note.read_text()))
    service.kill()
    wait_until(lambda: has_ended(worker))
    assert service.communicate()[0] == "ran\n"
