"""Servers and commands in other processes, and their peak memory."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx
import psutil

CORTEXSERVE = [sys.executable, "-m", "app.cli"]


@dataclass
class Server:
    port: int
    process: psutil.Process

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


def resident_mb(process: psutil.Process) -> float:
    with suppress(psutil.Error):
        # Workers share most of their pages, which Linux's proportional size counts once.
        sizes = [each.memory_full_info() for each in [process, *process.children(recursive=True)]]
        return sum(getattr(size, "pss", size.rss) for size in sizes) / 2**20
    return 0.0


@contextmanager
def peak_memory(process: psutil.Process) -> Iterator[list[float]]:
    """Samples of the resident megabytes, taken while the block runs."""
    samples, done = [resident_mb(process)], threading.Event()

    def sample() -> None:
        while not done.wait(0.25):
            samples.append(resident_mb(process))

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()
        samples.append(resident_mb(process))


@contextmanager
def running(command: list[str], ready_path: str) -> Iterator[Server]:
    """Start `command` with a free port as its last argument, and wait until it answers."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([*command, str(port)], stdout=log, stderr=log, start_new_session=True)
        server = Server(port, psutil.Process(process.pid))
        try:
            while not _answers(server.url + ready_path):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read().decode())
                time.sleep(0.2)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False


@contextmanager
def ours(*flags: object) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        database = ["--database-url", f"sqlite:///{folder}/benchmark.db", "--device", "cpu"]
        with running([*CORTEXSERVE, "serve", *database, *map(str, flags), "--port"], "/readyz") as server:
            yield server


@contextmanager
def baseline(name: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "benchmarks.baselines", name]
    with running(command, "/health" if name == "litserve" else "/openapi.json") as server:
        yield server
