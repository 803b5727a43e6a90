"""`cortexserve serve` in processes that start in a moment: each is forked from one that has the imports."""

import multiprocessing
import os
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx

from tests.support.service import free_port

FORKS = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
FORKS.set_forkserver_preload(["app.main", "app.cli", "pytest", "httpx", "starlette.testclient"])


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def connect(url, key=None):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return httpx.Client(base_url=url, headers=headers, timeout=120, verify=False, trust_env=False)


def answers(url):
    with suppress(httpx.TransportError), connect(url) as client:
        return client.get("/readyz").status_code == 200


def _serve(arguments, log, prepare):
    output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    if prepare:
        prepare()
    from app.cli import dispatch

    dispatch(arguments)


@contextmanager
def forked(folder, *flags, port=None, database=None, key=None, prepare=None):
    """Yields the server's `url`, `port`, `process`, `log` path and a `client`. `prepare` runs in it first."""
    port = port or free_port()
    url, log = f"http://127.0.0.1:{port}", Path(folder) / f"serve-{port}.log"
    database = database or f"sqlite:///{folder}/test.db"
    arguments = ["serve", "--device", "cpu", "--port", port, "--database-url", database, *flags]
    arguments += ["--api-key", key] if key else []
    process = FORKS.Process(target=_serve, args=([str(word) for word in arguments], log, prepare))
    process.start()
    try:
        wait_until(lambda: not process.is_alive() or answers(url))
        assert process.is_alive(), log.read_text()
        with connect(url, key) as client:
            yield SimpleNamespace(url=url, port=port, process=process, log=log, client=client)
    finally:
        process.kill()
        process.join()


def cap(process, kind, value):
    """Lower a running process's soft limit, or with None lift it again."""
    import resource

    _, hard = resource.prlimit(process.pid, kind)
    resource.prlimit(process.pid, kind, (hard if value is None else value, hard))


def slow_down(seconds):
    """A `prepare` that makes each step of `linear` take this long for bins that hold a count of 255."""
    from app.decoding import runner

    decode_batch = runner.decode_batch

    def slowly(decoder, calibrations, states, spikes):
        if any((counts == 255).any() for counts in spikes):
            time.sleep(seconds)
        return decode_batch(decoder, calibrations, states, spikes)

    runner.decode_batch, runner.ON_LOOP_UNDER_S = slowly, 0
