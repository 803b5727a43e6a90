"""uvicorn's two protocols, with a limit on headers and a short way for live frames."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame
from websockets.protocol import State

from app.http.errors import counted
from cortexserve.errors import InputError
from cortexserve.wire import limits

HEADER_BYTES = limits.MIB
# The ASGI extension under which a route finds its `Frames`.
DIRECT = "cortexserve.direct"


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
    """A route may set `take_frame`, which sees a binary message first if none is waiting, and say that it
    takes it. It then answers with `send_now`. ASGI's queue and tasks cost more than decoding a bin."""

    take_frame: Callable[[bytes], bool] | None = None

    async def run_asgi(self) -> None:
        extensions: Any = self.scope["extensions"]
        extensions[DIRECT] = self
        await super().run_asgi()

    def handle_bytes(self, event: Frame) -> None:
        unhindered = event.fin and self.queue.empty() and self.writable.is_set()
        if not (unhindered and self.take_frame and self.take_frame(bytes(event.data))):
            super().handle_bytes(event)

    def send_now(self, messages: Iterable[bytes | str]) -> None:
        if self.conn.state is State.OPEN and not self.transport.is_closing():
            for message in messages:
                if isinstance(message, str):
                    self.conn.send_text(message.encode())
                else:
                    self.conn.send_binary(message)
            self.transport.write(b"".join(self.conn.data_to_send()))

    def connection_lost(self, exc: Exception | None) -> None:
        self.take_frame = None
        super().connection_lost(exc)
