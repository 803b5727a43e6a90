"""JSON answers with one long list, written and sent in pieces so that live bins get through."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

import msgspec
from starlette.responses import StreamingResponse

PIECE_BYTES = 2**18


def long_response(answer: msgspec.Struct, name: str, items: Iterable[Any]) -> StreamingResponse:
    """`answer` with `items` in its field `name`. It is all encoded here, so no error can cut it short."""
    others = {key: value for key, value in msgspec.structs.asdict(answer).items() if key != name}
    pieces = [bytearray(msgspec.json.encode(others | {name: []}).removesuffix(b"]}"))]
    for number, item in enumerate(items):
        if len(pieces[-1]) > PIECE_BYTES:
            pieces.append(bytearray())
        pieces[-1] += b"," * bool(number) + msgspec.json.encode(item)
    pieces[-1] += b"]}"
    headers = {"content-length": str(sum(map(len, pieces)))}
    return StreamingResponse(_one_by_one(pieces[::-1]), headers=headers, media_type="application/json")


async def _one_by_one(last_first: list[bytearray]) -> AsyncIterator[bytes]:
    while last_first:
        yield bytes(last_first.pop())
        await asyncio.sleep(0)
