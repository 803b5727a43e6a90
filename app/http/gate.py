"""The first and the last thing that a request meets: access, the limits on memory, and errors as JSON."""

import asyncio
from contextlib import suppress

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from app.http.access import check_access
from app.http.errors import counted, error_response
from cortexserve.errors import InputError, OverloadedError, UnavailableError
from cortexserve.wire import limits
from cortexserve.wire.frames import NPY_TYPE

BINARY_TYPES = (NPY_TYPE.encode(), b"application/octet-stream", b"multipart/form-data")
# A long answer goes out in pieces, so that live bins get through and a reader that has stopped shows.
PIECE_BYTES = 2**17
# Between the pieces of a large body. Flat out, its sender and we would keep two cores from a rig beside us.
UPLOAD_PAUSE_S = 0.001


class Memory:
    """The bytes of the bodies that have come in, and of the answers that have not yet gone out."""

    def __init__(self) -> None:
        self.held = 0

    def require_room(self) -> None:
        if self.held > limits.BYTES_IN_FLIGHT:
            raise OverloadedError("Too many large requests are under way: try again shortly.")


class Gate:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers, service = dict(scope["headers"]), scope["app"].state.service
        transfer = _Transfer(service.memory, receive, send)
        try:
            check_access(service.settings, scope, headers)
            if scope["type"] == "websocket":
                return await self._app(scope, receive, send)
            if headers.get(b"content-type", b"").lower().startswith(BINARY_TYPES):
                transfer.limit = limits.BINARY_BYTES
            limits.check_body(int(headers.get(b"content-length", 0)), transfer.limit)
            return await self._app(scope, transfer.receive, transfer.send)
        except ClientDisconnect:
            return None
        except asyncio.CancelledError:
            # The server would answer for us, with a 500 in plain text.
            if scope["type"] == "http":
                late = UnavailableError("The service stopped before this request was done: send it again.")
                with suppress(RuntimeError):  # the answer had begun
                    await error_response(late)(scope, receive, send)
            raise
        except Exception as error:
            response = error_response(counted(error))
            if scope["type"] == "websocket":
                return await WebSocket(scope, receive, send).send_denial_response(response)
            return await response(scope, receive, send)
        finally:
            transfer.release()


class _Transfer:
    """One request's bytes in both directions. A client that stalls must not keep its share of the memory."""

    def __init__(self, memory: Memory, receive: Receive, send: Send) -> None:
        self._memory, self._receive, self._send = memory, receive, send
        self.limit, self._held, self._unfinished = limits.JSON_BYTES, 0, False

    async def receive(self) -> Message:
        message = await (self._receive_more() if self._unfinished else self._receive())
        self._unfinished = message.get("more_body", False)
        if size := len(message.get("body", b"")):
            self._hold(size)
            if self._held > limits.MIB:
                limits.check_body(self._held, self.limit)
                self._memory.require_room()
                await asyncio.sleep(UPLOAD_PAUSE_S)
        return message

    async def _receive_more(self) -> Message:
        try:
            async with asyncio.timeout(limits.STALLED_UPLOAD_S):
                return await self._receive()
        except TimeoutError:
            stalled = InputError(
                f"The upload stalled for {limits.STALLED_UPLOAD_S} s: send it again.", "stalled_upload"
            )
            stalled.status = 408
            raise stalled from None

    async def send(self, message: Message) -> None:
        body = message.get("body", b"")
        if len(body) <= PIECE_BYTES:
            return await self._send(message)
        self._hold(len(body))
        try:
            for first in range(0, len(body), PIECE_BYTES):
                piece = {"body": bytes(body[first : first + PIECE_BYTES]), "more_body": True}
                async with asyncio.timeout(limits.STALLED_ANSWER_S):
                    await self._send({**message, **piece})
                await asyncio.sleep(0)
            async with asyncio.timeout(limits.STALLED_ANSWER_S):
                await self._send({**message, "body": b""})
        except TimeoutError:
            counted(UnavailableError("The answer was not read.", "stalled_answer"))
            raise ClientDisconnect from None

    def _hold(self, size: int) -> None:
        self._held += size
        self._memory.held += size

    def release(self) -> None:
        self._memory.held -= self._held
