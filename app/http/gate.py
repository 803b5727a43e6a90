"""The first thing that a request meets: access, body limits, errors as JSON, and a short cut for bins."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from app.http.access import check_access
from app.http.bodies import BINARY_TYPES, error_response, too_large
from app.metrics import count_refusal
from app.settings import Settings
from cortexserve.errors import CortexServeError, InputError, OverloadedError, UnavailableError
from cortexserve.wire import limits

logger = logging.getLogger(__name__)

# A client that vanishes during an upload must not keep its share of the bytes in flight.
STALLED_UPLOAD_S = 60


class Gate:
    """`decode` answers `POST /decode` from here, since FastAPI's routing takes longer than decoding a bin."""

    def __init__(
        self, app: ASGIApp, settings: Settings, decode: Callable[[Request], Awaitable[Response]]
    ) -> None:
        self._app, self._settings, self._decode = app, settings, decode
        self._bytes_in_flight = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers = dict(scope["headers"])
        received, unfinished = 0, False

        async def receive_within_limits() -> Message:
            nonlocal received, unfinished
            message = await (_receive_more(receive) if unfinished else receive())
            size, unfinished = len(message.get("body", b"")), message.get("more_body", False)
            received += size
            self._bytes_in_flight += size
            if received > limit:
                raise too_large(limit)
            if received > limits.MIB and self._bytes_in_flight > limits.BYTES_IN_FLIGHT:
                raise OverloadedError("Too many large requests are under way: try again shortly.")
            return message

        try:
            check_access(self._settings, scope, headers)
            if scope["type"] == "websocket":
                return await self._app(scope, receive, send)
            binary = headers.get(b"content-type", b"").lower().startswith(BINARY_TYPES)
            limit = limits.BINARY_BYTES if binary else limits.JSON_BYTES
            if int(headers.get(b"content-length", 0)) > limit:
                raise too_large(limit)
            if scope["path"] == "/decode" and scope["method"] == "POST":
                response = await self._decode(Request(scope, receive_within_limits))
                return await response(scope, receive, send)
            return await self._app(scope, receive_within_limits, send)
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
            response = error_response(explain(error))
            if scope["type"] == "websocket":
                return await WebSocket(scope, receive, send).send_denial_response(response)
            return await response(scope, receive, send)
        finally:
            self._bytes_in_flight -= received


async def _receive_more(receive: Receive) -> Message:
    try:
        async with asyncio.timeout(STALLED_UPLOAD_S):
            return await receive()
    except TimeoutError:
        stalled = InputError(f"The upload stalled for {STALLED_UPLOAD_S} s: send it again.", "stalled_upload")
        stalled.status = 408
        raise stalled from None


def explain(error: Exception) -> CortexServeError:
    """Count a refusal, and turn a fault of ours into an error that says where to look."""
    if isinstance(error, MemoryError):
        logger.error("out of memory", exc_info=error)
        error = OverloadedError("The service lacks the memory for this request now: split it, or try later.")
    elif not isinstance(error, CortexServeError):
        logger.error("request failed", exc_info=error)
        error = CortexServeError(
            "The service failed on this request; its log has the cause.", "internal_error"
        )
    count_refusal(error.code)
    return error
