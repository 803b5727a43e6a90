"""Every failure as one of our errors, and those as JSON answers that never repeat the input."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastapi.exceptions import RequestValidationError, WebSocketRequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, Response

from app.metrics import count_refusal
from cortexserve.errors import CortexServeError, InputError, OverloadedError

logger = logging.getLogger(__name__)

HTTP_ERRORS = {
    404: ("not_found", "There is no such route: /docs lists them."),
    405: ("method_not_allowed", "This route does not take that method: see /docs."),
}


@dataclass
class Refusal:
    """`code` is stable, and `detail` names the cause and the remedy. `option`, set to `value`, settles it."""

    code: str
    detail: str
    option: str | None = None
    value: Any = None


_REFUSED = {"model": Refusal, "description": "Refused, with no change of state"}
REFUSALS: dict[int | str, dict[str, Any]] = {"4XX": _REFUSED, 503: _REFUSED}


def as_refusal(error: Exception) -> CortexServeError:
    """Log a fault of ours, and turn it into an error that says where to look."""
    if isinstance(error, CortexServeError):
        return error
    if isinstance(error, MemoryError):
        logger.error("out of memory", exc_info=error)
        return OverloadedError("The service lacks the memory for this request now: split it, or try later.")
    logger.error("request failed", exc_info=error)
    return CortexServeError("The service failed on this request; its log has the cause.", "internal_error")


def counted(error: Exception) -> CortexServeError:
    """The refusal that a caller is about to get."""
    refusal = as_refusal(error)
    count_refusal(refusal.code)
    return refusal


def error_response(error: CortexServeError) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(error.status)
    return JSONResponse(error.as_json(), error.status, headers)


def invalid(problems: Sequence[Any]) -> InputError:
    """The first of pydantic's problems. An unknown field goes unnamed, since that name is input."""
    first = problems[0]
    if first["type"] == "extra_forbidden":
        return InputError("The request holds an unknown field or parameter: /docs lists this route's.")
    place = ".".join(str(part)[:40] for part in first["loc"] if part not in ("query", "path")) or "The body"
    return InputError(f"{place}: {first['msg']} (see /docs).")


async def pass_on(connection: HTTPConnection, error: Any) -> Response:
    """Hand FastAPI's own refusals to the gate as ours."""
    if not isinstance(error, HTTPException):
        raise invalid(error.errors())
    code, detail = HTTP_ERRORS.get(error.status_code, ("invalid_input", str(error.detail)))
    refusal = InputError(detail, code)
    refusal.status = error.status_code
    raise refusal


HANDLERS: dict[Any, Any] = dict.fromkeys(
    [HTTPException, RequestValidationError, WebSocketRequestValidationError], pass_on
)
