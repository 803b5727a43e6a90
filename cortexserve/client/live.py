"""A WebSocket that runs in the caller's thread.

websockets' own blocking client reads in a second thread, which costs every bin two thread switches, and
more when the rig's other threads hold the interpreter. So its protocol is driven here on a plain socket.
"""

import socket
import time
from collections import deque
from contextlib import suppress
from typing import Any

from websockets.client import ClientProtocol
from websockets.frames import DATA_OPCODES, CloseCode, Frame, Opcode
from websockets.http11 import Response
from websockets.protocol import State
from websockets.uri import WebSocketURI

from cortexserve.client.transport import Transport, parse, refusal

READ_BYTES = 2**16


class LiveSocket:
    """Each `deadline` is on `time.monotonic`'s clock. After an error the socket is good only for closing."""

    def __init__(self, transport: Transport, query: str, deadline: float) -> None:
        transport.check_open()
        url, self._transport = transport.url, transport
        host, port = url.raw_host.decode(), url.port or (443 if transport.tls else 80)
        path = f"{url.raw_path.decode().rstrip('/')}/decode/stream"
        self._protocol = ClientProtocol(WebSocketURI(transport.tls is not None, host, port, path, query))
        self._events: deque[Any] = deque()
        try:
            self._socket = socket.create_connection((host, port), _left(deadline))
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if transport.tls:
                self._socket = transport.tls.wrap_socket(self._socket, server_hostname=host)
        except (OSError, UnicodeError) as error:
            raise transport.failure(error) from error
        try:
            self._shake_hands(deadline)
        except BaseException:
            self._socket.close()
            raise

    def _shake_hands(self, deadline: float) -> None:
        request = self._protocol.connect()
        request.headers.update(self._transport.headers)
        self._protocol.send_request(request)
        response: Response = self._next_event(deadline)
        self._transport.reached = True
        if self._protocol.handshake_exc:
            raise refusal(response.status_code, bytes(response.body))

    def exchange(self, frame: bytes, deadline: float) -> bytes | dict[str, Any]:
        """Send a binary frame, and return the next message."""
        if self._protocol.state is not State.OPEN:
            raise self._transport.failure("it closed the connection")
        self._protocol.send_binary(frame)
        return self.receive(deadline)

    def receive(self, deadline: float) -> bytes | dict[str, Any]:
        """The next message: the bytes of a binary one, or the fields of a text one."""
        parts: list[Frame] = []
        while not (parts and parts[-1].fin):
            frame: Frame = self._next_event(deadline)
            if frame.opcode is Opcode.CLOSE:
                raise self._transport.failure("it closed the connection")
            if frame.opcode in DATA_OPCODES:
                parts.append(frame)
        data = b"".join([part.data for part in parts])
        return data if parts[0].opcode is Opcode.BINARY else parse(data)

    def close(self) -> None:
        with self._socket, suppress(OSError):
            if self._protocol.state is State.OPEN:
                self._protocol.send_close(CloseCode.NORMAL_CLOSURE)
                self._socket.setblocking(False)
                self._flush()

    def _next_event(self, deadline: float) -> Any:
        try:
            while not self._events:
                self._socket.settimeout(_left(deadline))
                self._flush()
                if data := self._socket.recv(READ_BYTES):
                    self._protocol.receive_data(data)
                else:
                    self._protocol.receive_eof()
                self._events.extend(self._protocol.events_received())
                if not self._events and (not data or self._protocol.handshake_exc):
                    raise ConnectionError("it closed the connection")
        except OSError as error:
            raise self._transport.failure(error) from error
        return self._events.popleft()

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            self._socket.sendall(data)


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 1e-4)
