"""`POST /decode`."""

import time
from functools import lru_cache
from typing import Annotated, Any

import msgspec
import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import Field, PlainValidator, ValidationError
from starlette.datastructures import QueryParams

from app.decoding import bulk
from app.decoding.queries import BinNumber, DecodeQuery
from app.http.errors import REFUSALS, invalid
from app.http.openapi import NPY_ANSWER, asks, takes
from app.http.requests import Body, as_table, parse_json, read_body, unless_gone
from app.http.responses import json_response, npy_response, wants_npy
from cortexserve.counts import as_counts
from cortexserve.errors import CortexServeError, InputError
from cortexserve.wire import limits
from cortexserve.wire.decoding import Decoded
from cortexserve.wire.frames import is_npy, unpack_npy


class _BareRoute(APIRoute):
    """For a function from request to response. Solving its dependencies would take half as long as a step."""

    def get_route_handler(self) -> Any:
        return self.endpoint


router = APIRouter(tags=["decoding"], responses=REFUSALS, route_class=_BareRoute)

# Larger bodies are parsed by a worker. Either of these takes about a fifth of a millisecond.
SMALL_JSON_BYTES, SMALL_NPY_BYTES = 2**14, 2**18


def _as_counts(rows: Any) -> np.ndarray:
    if isinstance(rows, list) and rows and not isinstance(rows[0], list):
        rows = [rows]
    return as_counts(as_table(rows, "spikes"))


Count = Annotated[int, Field(ge=0, le=255)]
Counts = Annotated[np.ndarray, PlainValidator(_as_counts, list[list[Count]] | list[Count])]


class DecodeBody(Body):
    """`spikes` is bins × units, oldest first; a flat list is one bin."""

    spikes: Counts
    start: BinNumber | None = None


class _LiveBody(msgspec.Struct, forbid_unknown_fields=True):
    """`DecodeBody` as a live rig sends it, which msgspec checks alone in a fraction of the time."""

    spikes: Annotated[list[Annotated[list[int], msgspec.Meta(min_length=1)]], msgspec.Meta(min_length=1)]
    start: Annotated[int, msgspec.Meta(ge=0, le=limits.LAST_START)] | None = None


_LIVE_BODY = msgspec.json.Decoder(_LiveBody)


@router.post(
    "/decode",
    response_model=Decoded,
    responses=NPY_ANSWER,
    openapi_extra=takes(DecodeBody, npy=True) | asks(DecodeQuery),
)
async def decode(request: Request) -> Response:
    """Decode one bin or many. With a .npy body, `start` goes in the query, and the answer is .npy too."""
    query = _read_query(request.scope["query_string"])
    service, body = request.app.state.service, await read_body(request)
    try:
        if len(body) <= (SMALL_NPY_BYTES if is_npy(body) else SMALL_JSON_BYTES):
            spikes, start = _parse(body, query.start)
        else:
            parsing = service.sessions.workers.run(bulk.call, _parse, body, query.start)
            spikes, start = await unless_gone(request, parsing)
        write = _as_npy if wants_npy(request, is_npy(body)) else json_response
        if answer := service.express.at_once((query, spikes, start, time.perf_counter())):
            return write(answer)
        work = service.sessions.decode(query, spikes, start, write)
        return await (work if len(spikes) <= limits.REPEAT_BINS else unless_gone(request, work))
    except CortexServeError as error:
        service.watch.refused(query.session_id, error)
        raise


@lru_cache(maxsize=4096)
def _read_query(text: bytes) -> DecodeQuery:
    """A rig sends the same one with every bin, and FastAPI would take half as long over it as the decoder."""
    try:
        return DecodeQuery.model_validate(dict(QueryParams(text)))
    except ValidationError as error:
        raise invalid(error.errors()) from None


def _parse(content: bytes, start: int | None) -> tuple[np.ndarray, int | None]:
    if is_npy(content):
        return as_counts(unpack_npy(content)), start
    limits.check_body(len(content), limits.JSON_BYTES)
    try:
        live = _LIVE_BODY.decode(content)
        [width] = set(map(len, live.spikes))
        spikes = np.frombuffer(b"".join(map(bytes, live.spikes)), np.uint8).reshape(-1, width)
        given = live.start
    except (ValueError, RecursionError):  # whatever is not plainly right is read again, to name its fault
        body = parse_json(content, DecodeBody)
        spikes, given = body.spikes, body.start
    if start is not None and given not in (None, start):
        raise InputError("The query and the body give different values of start: give one.")
    return spikes, given if start is None else start


def _as_npy(answer: Decoded) -> Response:
    fields = dict(vars(answer))
    return npy_response(fields.pop("emg"), fields)
