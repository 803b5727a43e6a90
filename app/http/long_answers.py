"""Long answers, written and sent in pieces so that live bins get through."""

import asyncio
import io
import json
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.lib import format as npy
from starlette.responses import Response, StreamingResponse

from cortexserve.wire.frames import FIELDS_HEADER, NPY_TYPE

PIECE_BYTES = 2**18

Piece = bytes | bytearray | memoryview


def long_response(answer: msgspec.Struct, name: str, items: Iterable[Any]) -> StreamingResponse:
    """`answer` with `items` in its field `name`. It is all encoded here, so no error can cut it short."""
    others = {key: value for key, value in msgspec.structs.asdict(answer).items() if key != name}
    pieces = [bytearray(msgspec.json.encode(others | {name: []}).removesuffix(b"]}"))]
    for number, item in enumerate(items):
        if len(pieces[-1]) > PIECE_BYTES:
            pieces.append(bytearray())
        pieces[-1] += b"," * bool(number) + msgspec.json.encode(item)
    pieces[-1] += b"]}"
    return _in_pieces(pieces, "application/json", {})


def npy_response(array: np.ndarray, fields: Any) -> Response:
    """`array` as .npy, with `fields` in a header. `numpy.save` would hold the interpreter to copy it."""
    array, head = np.ascontiguousarray(array), io.BytesIO()
    npy.write_array_header_1_0(head, npy.header_data_from_array_1_0(array))
    data, headers = array.data.cast("B"), {FIELDS_HEADER: json.dumps(msgspec.to_builtins(fields))}
    if len(data) <= PIECE_BYTES:
        return Response(head.getvalue() + data, 200, headers, NPY_TYPE)
    pieces = [data[first : first + PIECE_BYTES] for first in range(0, len(data), PIECE_BYTES)]
    return _in_pieces([head.getvalue(), *pieces], NPY_TYPE, headers)


def _in_pieces(pieces: Sequence[Piece], media_type: str, headers: Mapping[str, str]) -> StreamingResponse:
    length = {"content-length": str(sum(map(len, pieces)))}
    return StreamingResponse(_one_by_one(list(reversed(pieces))), 200, {**headers, **length}, media_type)


async def _one_by_one(last_first: list[Piece]) -> AsyncIterator[bytes]:
    while last_first:
        yield bytes(last_first.pop())
        await asyncio.sleep(0)
