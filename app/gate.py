"""The first thing that a request meets: access, body limits, errors as JSON, and a short cut for bins."""

import logging
from collections.abc import Awaitable, Callable

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from app import limits
from app.access import check_access
from app.bodies import BINARY_TYPES, error_response, too_large
from app.metrics import count_refusal
from app.settings import Settings
from cortexserve.errors import CortexServeError, OverloadedError

logger = logging.getLogger(__name__)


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
        received = 0

        async def receive_within_limits() -> Message:
            nonlocal received
            message = await receive()
            size = len(message.get("body", b""))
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
            binary = headers.get(b"content-type", b"").startswith(BINARY_TYPES)
            limit = limits.BINARY_BYTES if binary else limits.JSON_BYTES
            if int(headers.get(b"content-length", 0)) > limit:
                raise too_large(limit)
            if scope["path"] == "/decode" and scope["method"] == "POST":
                response = await self._decode(Request(scope, receive_within_limits))
                return await response(scope, receive, send)
            return await self._app(scope, receive_within_limits, send)
        except ClientDisconnect:
            return None
        except Exception as error:
            response = error_response(explain(error))
            if scope["type"] == "websocket":
                return await WebSocket(scope, receive, send).send_denial_response(response)
            return await response(scope, receive, send)
        finally:
            self._bytes_in_flight -= received


def explain(error: Exception) -> CortexServeError:
    """Count a refusal, and turn a fault of ours into an error that says where to look."""
    if not isinstance(error, CortexServeError):
        logger.error("request failed", exc_info=error)
        error = CortexServeError(
            "The service failed on this request; its log has the cause.", "internal_error"
        )
    count_refusal(error.code)
    return error
