"""`POST /decode`."""

import re
from contextlib import suppress
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Raw, Struct
from msgspec.json import Decoder

from app.decoding.live import Answer
from app.decoding.routes.queries import BinNumber, StreamQuery, read_query
from app.http.bodies import json_response, read_body, read_json, read_rows, wants_npy, write_rows
from app.http.long_answers import long_response, npy_response
from app.http.openapi import documented
from app.service import service_of
from cortexserve.counts import as_counts
from cortexserve.errors import InputError, LimitError
from cortexserve.wire import limits
from cortexserve.wire.frames import is_npy, unpack_npy
from models.emg.drift import Drift

router = APIRouter(tags=["decoding"])

# Anything larger is parsed or written in a thread.
SMALL_BYTES, SMALL_VALUES = 16_384, 1024

NESTED = re.compile(rb"\[\s*\[")

COUNT = {"type": "integer", "minimum": 0, "maximum": 255}
ROW = {"type": "array", "items": COUNT}
Table = Annotated[
    Raw, Meta(extra_json_schema={"type": "array", "items": {"type": "array", "items": {"type": "number"}}})
]


class DecodeQuery(StreamQuery, frozen=True):
    start: BinNumber | None = None


class DecodeRequest(Struct, forbid_unknown_fields=True):
    """`spikes` is bins × units, oldest first; a flat list is one bin."""

    spikes: Annotated[Raw, Meta(extra_json_schema={"type": "array", "items": {"anyOf": [ROW, COUNT]}})]
    start: BinNumber | None = None


class _PlainRequest(DecodeRequest):
    """A live request's usual form, which msgspec checks alone in a fraction of the time."""

    spikes: Annotated[list[Annotated[list[int], Meta(min_length=1)]], Meta(min_length=1)]  # type: ignore[assignment]


_PLAIN = Decoder(_PlainRequest)


class DecodeAnswer(Struct):
    """One row of `emg` per bin. `missed` counts the bins skipped just before `start`."""

    session_id: str
    start: int
    emg: Table
    muscles: tuple[str, ...]
    calibrated: bool
    drift: Drift
    missed: int


@router.post("/decode", openapi_extra=documented(DecodeAnswer, DecodeRequest, DecodeQuery, npy=True))
async def decode(request: Request) -> Response:
    """Decode one bin or many. With a .npy body, `start` goes in the query, and the answer is .npy too."""
    service, query, body = service_of(request), read_query(request, DecodeQuery), await read_body(request)
    spikes, start = _read(body) if len(body) <= SMALL_BYTES else await service.bulk.run(_read, body)
    if start is None:
        start = query.start
    elif query.start not in (None, start):
        raise InputError("The query and the body give different values of start: give one.")
    answer = await service.decoding.decode(
        query.session_id, spikes, start, query.on_gap == "continue", query.reuse
    )
    as_npy = wants_npy(request, is_npy(body))
    if answer.emg.size <= SMALL_VALUES:
        return _write(query.session_id, answer, as_npy)
    return await service.bulk.run(_write, query.session_id, answer, as_npy, always=True)


def _read(body: bytes) -> tuple[np.ndarray, int | None]:
    if is_npy(body):
        return as_counts(unpack_npy(body)), None
    if len(body) <= SMALL_BYTES:
        with suppress(ValueError):  # whatever is not plainly right is read again below, to name its fault
            plain = _PLAIN.decode(body)
            return np.array([memoryview(bytes(row)) for row in plain.spikes], np.uint8, ndmin=2), plain.start
    request = read_json(body, DecodeRequest)
    # Counted by numpy, since `bytes.count` would hold the interpreter.
    if np.count_nonzero(np.frombuffer(body, np.uint8) == ord("[")) > limits.DECODE_BINS + 1:
        raise LimitError(f"A request holds at most {limits.DECODE_BINS:,} bins: split it.")
    rows = read_json(request.spikes, list[Raw]) if NESTED.match(request.spikes) else [request.spikes]
    return as_counts(read_rows(rows, "spikes")), request.start


def _write(session_id: str, answer: Answer, as_npy: bool) -> Response:
    apart = as_npy or answer.emg.size > SMALL_VALUES
    emg = Raw(b"null") if apart else write_rows(answer.emg)
    fields = DecodeAnswer(
        session_id, answer.start, emg, answer.muscles, answer.calibrated, answer.drift, answer.missed
    )
    if as_npy:
        return npy_response(
            answer.emg, {name: getattr(fields, name) for name in fields.__struct_fields__ if name != "emg"}
        )
    if apart:
        return long_response(fields, "emg", (row.tolist() for row in answer.emg))
    return json_response(fields)
