"""Reading and writing bodies, without holding the interpreter for long.

A JSON array is split into its rows first and parsed a few at a time, so that the thread doing it lets
live bins through.
"""

import asyncio
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from cortexserve.errors import CortexServeError, InputError, LimitError
from cortexserve.wire import limits
from cortexserve.wire.frames import NPY_TYPE

BINARY_TYPES = (NPY_TYPE.encode(), b"application/octet-stream", b"multipart/form-data")
VALUES_AT_ONCE = 4096

_ROW = msgspec.json.Decoder(list[float])
_NULLABLE_ROW = msgspec.json.Decoder(list[float | None] | None)

Body = TypeVar("Body")


def too_large(limit: int) -> LimitError:
    remedy = f", or send /decode and /abide a .npy body as {NPY_TYPE}" if limit == limits.JSON_BYTES else ""
    return LimitError(f"The body is over the limit of {limit // limits.MIB} MiB: split it{remedy}.")


async def read_body(request: Request) -> bytes:
    """Starlette would join a large body's pieces on the event loop, while every stream waits."""
    pieces = [piece async for piece in request.stream()]
    if sum(map(len, pieces)) <= limits.MIB:
        return b"".join(pieces)
    return await asyncio.to_thread(b"".join, pieces)


def read_json(body: bytes | msgspec.Raw, kind: type[Body]) -> Body:
    """Parse a body as a msgspec Struct. Declare large arrays as `list[msgspec.Raw]`, for `read_rows`."""
    if len(body) > limits.JSON_BYTES:
        raise too_large(limits.JSON_BYTES)
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        problem = str(error)
        if "unknown field" in problem or "Invalid enum value" in problem:  # these two repeat the input
            problem = "It holds an unknown field or choice"
        raise InputError(f"The body does not fit this route (see /docs). {problem[:200]}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if re.search(rb"NaN|Infinity", body):
            raise InputError("The body holds NaN or Infinity: JSON has neither. Missing is null.") from None
        reason = error if isinstance(error, msgspec.DecodeError) else "it is not UTF-8"
        raise InputError(f"The body is not valid JSON ({reason}).", "invalid_json") from None
    except RecursionError:
        raise InputError("The body's JSON is nested too deeply.", "invalid_json") from None


def read_rows(rows: Sequence[msgspec.Raw], name: str, *, nullable: bool = False) -> np.ndarray:
    """Rows of numbers as float64 (rows, width). If `nullable`, null is NaN, and so is a whole null row."""
    decode = (_NULLABLE_ROW if nullable else _ROW).decode
    table = None
    for number, raw in enumerate(rows):
        try:
            row = decode(raw)
        except msgspec.ValidationError as error:
            raise InputError(
                f"Row {number} of {name} must be a list of numbers. {str(error)[:200]}."
            ) from None
        if row is None:
            continue
        if table is None:
            if len(rows) * len(row) > limits.JSON_BYTES // 2:
                raise InputError(f"The rows of {name} differ in length.", "ragged_rows")
            table = np.full((len(rows), len(row)), np.nan)
        if len(row) != table.shape[1]:
            raise InputError(
                f"The rows of {name} differ in length: row {number} has {len(row)} values, "
                f"and those before it {table.shape[1]}.",
                "ragged_rows",
            )
        table[number] = row
    if table is None or not table.size:
        raise InputError(f"{name} is empty.")
    return table


def write_rows(table: np.ndarray) -> msgspec.Raw:
    """A 2-D array as JSON, to place in an answer. NaN is written as null."""
    if table.size <= VALUES_AT_ONCE:
        return msgspec.Raw(msgspec.json.encode(table.tolist()))
    step = max(1, VALUES_AT_ONCE // max(1, table.shape[1]))
    parts = [
        msgspec.json.encode(table[first : first + step].tolist()) for first in range(0, len(table), step)
    ]
    return msgspec.Raw(b"[%s]" % b",".join([part[1:-1] for part in parts]))


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def wants_npy(request: Request, sent_npy: bool) -> bool:
    """The answer is in the format that Accept names, or else in that of the request."""
    accept = request.headers.get("accept", "")
    return NPY_TYPE in accept or (sent_npy and "application/json" not in accept)


def error_response(error: CortexServeError) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(error.status)
    return json_response(error.as_json(), error.status, headers)
