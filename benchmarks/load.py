"""A load generator on bare sockets, so that what is timed is the server and not an HTTP library."""

import base64
import heapq
import json
import select
import selectors
import socket
import struct
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from cortexserve.wire.frames import pack_frame

PERIOD_S = 0.02
# Opened before any socket, since select() takes only the first 1,024 file descriptors.
_SELECTOR = selectors.DefaultSelector()


class Rig:
    """One session on one connection, sending a bin and reading its answer."""

    def __init__(
        self,
        port: int,
        spikes: np.ndarray,
        path: str = "/decode",
        name_in_body: bool = False,
        name: str | None = None,
    ) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.name = name or uuid.uuid4().hex
        self._spikes, self._sent, self._buffer = spikes, 0, b""
        self._target = f"{path}?session_id={self.name}&uncalibrated=true HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        extra = {"session_id": self.name} if name_in_body else {}
        bodies = [json.dumps({"spikes": [counts], **extra}) for counts in spikes[:16].tolist()]
        head = f"POST {self._target}Content-Type: application/json\r\nContent-Length: "
        self._requests = [f"{head}{len(body)}\r\n\r\n{body}".encode() for body in bodies]

    def send(self) -> None:
        self.socket.sendall(self._request())
        self._sent += 1

    def _request(self) -> bytes:
        return self._requests[self._sent % len(self._requests)]

    def receive(self) -> bool:
        """Read what has come, and say whether the answer is whole. A refusal raises."""
        data = self.socket.recv(65536)
        if not data:
            raise ConnectionError("closed")
        self._buffer += data
        return self._take_answer()

    def _take_answer(self) -> bool:
        head, found, body = self._buffer.partition(b"\r\n\r\n")
        if not found or len(body) < int(head.partition(b"content-length: ")[2].partition(b"\r")[0]):
            return False
        if not head.startswith(b"HTTP/1.1 200"):
            raise ConnectionError(body.decode())
        self._buffer = b""
        return True

    def round_trip(self) -> None:
        self.send()
        while not self.receive():
            pass


class SocketRig(Rig):
    def __init__(
        self, port: int, spikes: np.ndarray, path: str = "/decode/stream", name: str | None = None
    ) -> None:
        super().__init__(port, spikes, path, name=name)
        key = base64.b64encode(uuid.uuid4().bytes).decode()
        upgrade = f"Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Key: {key}\r\n"
        self.socket.sendall(f"GET {self._target}{upgrade}Sec-WebSocket-Version: 13\r\n\r\n".encode())
        greeting = b""
        while not greeting.endswith(b"}"):
            greeting += self.socket.recv(65536)

    def _request(self) -> bytes:
        payload = pack_frame(self._sent, self._spikes[self._sent % len(self._spikes)])
        return struct.pack(">BBI", 0x82, 0x80 | len(payload), 0) + payload  # binary, masked with zeros

    def _take_answer(self) -> bool:
        answered = False
        while len(self._buffer) >= 4:
            kind, size = self._buffer[0] & 15, self._buffer[1]
            first, size = (4, int.from_bytes(self._buffer[2:4])) if size == 126 else (2, size)
            if len(self._buffer) < first + size:
                break
            payload, self._buffer = self._buffer[first : first + size], self._buffer[first + size :]
            if kind == 9:  # a ping
                self.socket.sendall(struct.pack(">BBI", 0x8A, 0x80 | size, 0) + payload)
            if kind == 1 and b'"error"' in payload:
                raise ConnectionError(payload.decode())
            answered |= kind == 2
        return answered


def on_the_clock(rigs: list[Rig], go_on: Callable[[float], bool]) -> list[float]:
    """Each rig owes a bin every 20 ms, evenly staggered, for as long as `go_on(seconds)` holds.

    Latency runs from when a bin was due, so a late answer counts against the bins behind it too.
    """
    for rig in rigs:
        rig.round_trip()
    owed: dict[int, float] = {}
    with ExitStack() as registered:
        for number, rig in enumerate(rigs):
            _SELECTOR.register(rig.socket, selectors.EVENT_READ, number)
            registered.callback(_SELECTOR.unregister, rig.socket)
        began, latencies = time.perf_counter(), []
        idle = [(began + PERIOD_S * number / len(rigs), number) for number in range(len(rigs))]
        while (sending := go_on(time.perf_counter() - began)) or owed:
            while sending and idle and idle[0][0] <= time.perf_counter():
                due, number = heapq.heappop(idle)
                owed[number] = due
                rigs[number].send()
            # epoll's own time-out is in whole milliseconds.
            wait = max(0.0, idle[0][0] - time.perf_counter()) if idle and sending else 1.0
            select.select([_SELECTOR], [], [], wait)
            for key, _ in _SELECTOR.select(0):
                if rigs[key.data].receive():
                    due = owed.pop(key.data)
                    latencies.append(time.perf_counter() - due)
                    heapq.heappush(idle, (due + PERIOD_S, key.data))
    return latencies
