"""One served process for the tests of the client and the commands, and a relay that breaks connections."""

import atexit
import socket
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

import uvicorn

from app.main import create_app
from app.settings import Settings
from tests.support.decoders import day
from tests.support.service import served

KEY = "a-test-key"
FIRST = 800


@cache
def shared_service():
    """`linear` and `networks`, behind an API key."""
    stack = ExitStack()
    atexit.register(stack.close)
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    return stack.enter_context(served(folder, "--device", "cpu", env={"CORTEXSERVE_API_KEY": KEY}))


@contextmanager
def in_thread(folder, port, **settings):
    """A real server that starts in a moment, since this process has imported torch already."""
    app = create_app(Settings(database_url=f"sqlite:///{folder}/test.db", device="cpu", **settings))
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_config=None))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        while not server.started:
            assert thread.is_alive()
            time.sleep(0.01)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()


def calibrated(session, recording=None):
    start = (recording or day())[:FIRST]
    session.calibrate(start.spikes, start.emg, bin_size_s=start.bin_size_s, muscles=start.muscles)
    return session


class Relay:
    """Passes connections on to the loopback port `target`.

    While `down`, it closes each at once. The next answer that holds the bytes `lose` is lost with its
    connection. While `frozen`, answers are swallowed, as by a dead link.
    """

    def __init__(self, target):
        self.target, self.down, self.frozen, self.lose = target, False, False, None
        self._listener, self._open = socket.create_server(("127.0.0.1", 0)), []
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        while self._open:
            _close(self._open.pop())

    def close(self):
        _close(self._listener)
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if self.down:
                    _close(near)
                    continue
                far = socket.create_connection(("127.0.0.1", self.target))
                self._open += [near, far]
                for ends in ((near, far, False), (far, near, True)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, is_answer):
        with suppress(OSError):
            while data := source.recv(2**16):
                if is_answer and self.lose is not None and self.lose in data:
                    self.lose = None
                    break
                if not (is_answer and self.frozen):
                    sink.sendall(data)
        _close(source)
        _close(sink)


def _close(end):
    with end, suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
