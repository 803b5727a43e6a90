"""Worker processes for long work, so that live bins never wait for the interpreter.

The standard library's pools cannot cancel a job that has begun, and copy each job while they hold the
interpreter. Here a job is pickled straight onto a socket, which copies no large array or body.
"""

import asyncio
import gc
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from app.http.errors import as_refusal
from app.logs import configure_logs
from cortexserve.errors import CortexServeError, OverloadedError, UnavailableError
from cortexserve.wire import limits

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# On Linux each worker is forked from one idle process that has the imports, so it starts in a moment.
PROCESSES: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
PROCESSES.set_forkserver_preload(["app.main"])
NICENESS = 10

_starting = threading.Lock()


def prepare() -> None:
    """Have the workers' imports begin, so that they run beside the service's own."""
    if sys.platform == "linux":
        from multiprocessing import forkserver

        forkserver.ensure_running()


class Workers:
    """Up to `count` processes, started as they are needed, that each run one job at a time.

    Each calls `load` once, and passes the result to every job as its first argument. `load`, jobs and their
    results must pickle. `admit` may refuse a job when its turn comes. Making the pool starts its first
    process, and raises what `load` raises.
    """

    def __init__(
        self, name: str, load: Callable[[], Any], count: int, admit: Callable[[], None] = lambda: None
    ) -> None:
        self._name, self._admit, self._waiting = name, admit, 0
        self._all = [_Worker(load) for _ in range(count)]
        self._threads = ThreadPoolExecutor(count, name)
        # Last in, first out, so that a second process starts only when the first is busy.
        self._idle: asyncio.LifoQueue[_Worker] = asyncio.LifoQueue()
        for worker in reversed(self._all):
            self._idle.put_nowait(worker)
        try:
            self.call(_nothing)
        except BaseException:
            self.close()
            raise

    def call(self, job: Callable[..., Result], *arguments: Any) -> Result:
        """Run a job and wait for it. Only for use before serving begins."""
        return self._all[0].call(job, arguments)

    async def run(self, job: Callable[..., Result], *arguments: Any) -> Result:
        """Run a job in its turn. Cancelling this stops the job."""
        if self._waiting >= limits.WAITING_IN_BACKGROUND:
            raise OverloadedError(f"Too many requests are waiting for {self._name}: try again shortly.")
        self._waiting += 1
        try:
            worker = await self._idle.get()
        finally:
            self._waiting -= 1
        try:
            self._admit()
        except CortexServeError:
            self._idle.put_nowait(worker)
            raise
        worker.abandoned = False
        running = asyncio.get_running_loop().run_in_executor(self._threads, worker.call, job, arguments)
        running.add_done_callback(lambda done: self._release(worker, done))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            if not running.done():
                worker.abandon()
            raise

    def _release(self, worker: "_Worker", done: asyncio.Future[Any]) -> None:
        done.exception()  # no one else asks for that of a cancelled job, and asyncio would log it
        self._idle.put_nowait(worker)

    def close(self) -> None:
        for worker in self._all:
            worker.abandon()
        self._threads.shutdown(wait=False)


class _Worker:
    """One process, which the next job replaces once it has died. Only `abandon` may overlap another call."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load, self.abandoned = load, False
        self._process: Any = None

    def call(self, job: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
        try:
            if not (self._process and self._process.is_alive()):
                self._start()
            if self.abandoned:
                raise EOFError
            return self._exchange(job, arguments)
        except (OSError, EOFError, pickle.UnpicklingError, MemoryError):
            self._stop()
            if not self.abandoned:
                logger.error("a worker was killed or ran out of memory")
            raise UnavailableError(
                "The process that worked on this request was killed or ran out of memory, so nothing has "
                "changed. Send the request again, or split it.",
                "worker_lost",
            ) from None

    def abandon(self) -> None:
        self.abandoned = True
        if process := self._process:
            process.kill()

    def _start(self) -> None:
        self._stop()
        ours, theirs = socket.socketpair()
        process = PROCESSES.Process(target=_serve, args=(theirs,), daemon=True)
        # With the main module in sight, multiprocessing would run the user's script again in the worker.
        with ours:
            with theirs, _starting:
                main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
                try:
                    process.start()
                finally:
                    sys.modules["__main__"] = main
            self._process, self._file = process, ours.makefile("rwb")
            # On Windows its end of the socket stays open if it dies before taking it.
            if ours not in wait([ours, process.sentinel]) or not self._file.read(1):
                raise EOFError
        try:
            self._exchange(self._load, ())
        except CortexServeError:
            self._stop()
            raise

    def _exchange(self, job: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
        try:
            _send(self._file, (job, arguments))
        except Exception:
            self._stop()  # It would read the next job as the rest of this one.
            raise
        result = pickle.load(self._file)
        if isinstance(result, CortexServeError):
            raise result
        return result

    def _stop(self) -> None:
        if process := self._process:
            process.kill()
            with suppress(OSError):
                self._file.close()
            process.join()
        self._process = None


def _send(file: Any, message: Any) -> None:
    pickle.dump(message, file, protocol=5)
    file.flush()


def _nothing(loaded: Any) -> None:
    pass


def _serve(connection: socket.socket) -> None:
    _stand_back()
    configure_logs(whole_process=True)
    connection.setblocking(True)
    # Lacking memory, it just ends: what it had taken is then given back, and the service replaces it.
    with suppress(OSError, EOFError, MemoryError), connection.makefile("rwb") as file:
        connection.sendall(b"+")
        load = pickle.load(file)  # which imports the libraries to be limited
        threadpool_limits(1, "blas")  # Idle threads would spin on the core that live bins need.
        loaded = _attempt(*load)
        _send(file, loaded if isinstance(loaded, CortexServeError) else None)
        gc.freeze()
        while True:
            _send(file, _attempt(*pickle.load(file), loaded))


def _attempt(job: Callable[..., Any], arguments: tuple[Any, ...], *loaded: Any) -> Any:
    try:
        return job(*loaded, *arguments)
    except MemoryError:
        raise
    except Exception as error:
        return as_refusal(error)


def _stand_back() -> None:
    """Give way to live bins for the processor and for memory, and end when the service does."""
    # Ctrl-C reaches every process of a terminal, but the service finishes the work that it has accepted.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        os.nice(NICENESS)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_bytes(b"1000")

    def follow(service: Any) -> None:
        service.join()
        os._exit(1)

    threading.Thread(target=follow, args=[multiprocessing.parent_process()], daemon=True).start()
