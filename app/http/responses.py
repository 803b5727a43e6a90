"""Answers that hold arrays, as JSON or .npy. They pickle, so a worker can make them."""

import json
from typing import Any

import msgspec
import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from cortexserve.wire.frames import FIELDS_HEADER, NPY_TYPE, pack_npy

VALUES_AT_ONCE = 4096


def _as_lists(array: np.ndarray) -> Any:
    """A large table goes row by row, since all its numbers as Python objects take eight times the room."""
    return list(array) if array.ndim > 1 and array.size > VALUES_AT_ONCE else array.tolist()


_ENCODER = msgspec.json.Encoder(enc_hook=_as_lists)


def json_response(answer: Any) -> Response:
    """`answer` may hold numpy arrays where its type has lists. NaN is written as null."""
    return Response(_ENCODER.encode(answer), media_type="application/json")


def npy_response(array: np.ndarray, fields: Any) -> Response:
    return Response(pack_npy(array), 200, {FIELDS_HEADER: json.dumps(msgspec.to_builtins(fields))}, NPY_TYPE)


def wants_npy(request: Request, sent_npy: bool) -> bool:
    """The answer is in the format that Accept names, or else in that of the request."""
    accept = request.headers.get("accept", "")
    return NPY_TYPE in accept or (sent_npy and "application/json" not in accept)
