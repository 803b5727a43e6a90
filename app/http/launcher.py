"""uvicorn as `cortexserve serve` runs it, with a shutdown that finishes accepted work."""

import asyncio
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from app.http.protocols import Frames, Http
from cortexserve.wire import limits

# Longer than clients and proxies keep an idle connection, so that it is never we who close one mid-request.
KEEP_ALIVE_S = 75
# Of the time for shutting down, the most that goes to the frames that rigs have already sent.
DRAIN_S = 2
# The process ends this long after that time, even if a thread is stuck on the device or the database.
LAST_RESORT_S = 2


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, is_busy: Callable[[], bool]) -> None:
        super().__init__(config)
        self._is_busy = is_busy

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        last_resort = threading.Timer(limits.SHUTDOWN_S + LAST_RESORT_S, os._exit, [1])
        last_resort.daemon = True
        last_resort.start()
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn waits for requests, but closes WebSockets at once."""
        for listener in self.servers:
            listener.close()
        began = time.monotonic()
        while self._is_busy() and time.monotonic() < began + DRAIN_S:
            await asyncio.sleep(0.001)
        self.config.timeout_graceful_shutdown = limits.SHUTDOWN_S - round(time.monotonic() - began)
        await super().shutdown(sockets)


def run_server(app: ASGIApp, is_busy: Callable[[], bool], host: str, port: int) -> None:
    """`is_busy` says whether frames are still being answered."""
    config = uvicorn.Config(
        app,
        host=host,
        port=port,
        workers=1,
        http=Http,
        ws=Frames,
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_S,
        ws_max_size=2 * limits.FRAME_BYTES,
        ws_per_message_deflate=False,
    )
    server = _Server(config, is_busy)
    with suppress(KeyboardInterrupt):
        server.run()
    if not server.started:
        raise SystemExit(1)
