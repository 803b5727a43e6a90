"""uvicorn's two protocols, with a limit on headers and a short way for live frames."""

import json
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame, apply_mask

from app.http.errors import counted
from cortexserve.errors import InputError
from cortexserve.wire import limits

HEADER_BYTES = limits.MIB
# The ASGI extension under which a route finds its `Frames`.
DIRECT = "cortexserve.direct"
# The first byte of a whole message, and the bit of the second that a client sets.
TEXT, BINARY, MASKED = 0x81, 0x82, 0x80


class _OneWrite:
    """Holds an answer's head until its body follows, which spares a live bin a system call at each end."""

    def __init__(self, transport: Any) -> None:
        self._transport = transport
        self._head: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._head is None and data.startswith(b"HTTP/1.1 200"):
            self._head = data
        else:
            self._transport.write(self._head + data if self._head else data)
            self._head = self._head and b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Http(HttpToolsProtocol):
    """uvicorn would collect headers without end, before the key is checked, and refuse in plain text."""

    _header_bytes: int | None = 0  # None while a body is read

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > HEADER_BYTES:
                self.send_400_response("The headers are over the limit of 1 MiB.")

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()
        if self.cycle and self.scope["method"] == "POST" and self.scope["path"] == "/decode":
            self.cycle.transport = _OneWrite(self.transport)  # type: ignore[assignment]

    def send_400_response(self, msg: str) -> None:
        body = json.dumps(counted(InputError(msg, "invalid_http")).as_json())
        head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
        self.transport.write(f"HTTP/1.1 400 Bad Request\r\n{head}\r\n\r\n{body}".encode())
        self.transport.close()


class Frames(WebSocketsSansIOProtocol):
    """A route may set `take_frame`, which is offered each small binary message that comes alone while none is
    waiting, and answer with `send_now`. The general parser and ASGI cost more than decoding a bin."""

    take_frame: Callable[[bytes], bool] | None = None
    # What the general parser holds of a frame that is not yet whole.
    _unparsed = 0

    async def run_asgi(self) -> None:
        extensions: Any = self.scope["extensions"]
        extensions[DIRECT] = self
        await super().run_asgi()

    def data_received(self, data: bytes) -> None:
        if not (self.take_frame and (payload := self._whole_message(data)) and self.take_frame(payload)):
            self._unparsed += len(data) if self.handshake_initiated else 0
            super().data_received(data)

    def send_now(self, messages: Iterable[bytes | str]) -> None:
        if not (self.close_sent or self.transport.is_closing()):
            self.transport.write(b"".join(map(_framed, messages)))

    def handle_events(self) -> None:
        sizes = [len(event.data) for event in self.conn.events if isinstance(event, Frame)]
        self._unparsed -= sum(len(_head(BINARY, size, MASKED)) + 4 + size for size in sizes)
        super().handle_events()

    def _whole_message(self, data: bytes) -> bytes | None:
        size = len(data) - (6 if len(data) < 132 else 8)
        unfinished = self._unparsed or self.frames or self.close_sent
        if 0 < size < 2**16 and not unfinished and self.queue.empty() and self.writable.is_set():
            head = _head(BINARY, size, MASKED)
            if data.startswith(head) and len(data) == len(head) + 4 + size:
                return apply_mask(data[-size:], data[len(head) : -size])
        return None

    def connection_lost(self, exc: Exception | None) -> None:
        self.take_frame = None
        super().connection_lost(exc)


@lru_cache(maxsize=256)
def _head(kind: int, size: int, masked: int = 0) -> bytes:
    """A frame's bytes before its mask or its payload (RFC 6455, 5.2)."""
    length, width = (size, 0) if size < 126 else (126, 2) if size < 2**16 else (127, 8)
    return bytes([kind, masked | length]) + (size.to_bytes(width) if width else b"")


def _framed(message: bytes | str) -> bytes:
    kind, payload = (TEXT, message.encode()) if isinstance(message, str) else (BINARY, message)
    return _head(kind, len(payload)) + payload
