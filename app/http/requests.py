"""Bodies that may be large: taken in on the event loop, and parsed wherever their work is done."""

import asyncio
import re
from collections.abc import Coroutine
from typing import Any, TypeVar

import msgspec
import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import ClientDisconnect, Request

from app.http.errors import invalid
from cortexserve.errors import InputError
from cortexserve.wire import limits


class Body(BaseModel):
    """A JSON body. Give a field of many numbers a `PlainValidator` that calls `as_table`."""

    model_config = ConfigDict(extra="forbid", strict=True, arbitrary_types_allowed=True)


Parsed = TypeVar("Parsed", bound=BaseModel)
Result = TypeVar("Result")


async def read_body(request: Request) -> bytes:
    """Starlette would join a large body's pieces on the event loop, while every live bin waits."""
    pieces = [piece async for piece in request.stream()]
    if sum(map(len, pieces)) <= limits.MIB:
        return b"".join(pieces)
    return await asyncio.to_thread(b"".join, pieces)


async def unless_gone(request: Request, work: Coroutine[Any, Any, Result]) -> Result:
    """Wait for `work`, and cancel it if the caller goes away. The request's body must have been read."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def parse_json(body: bytes, model: type[Parsed]) -> Parsed:
    limits.check_body(len(body), limits.JSON_BYTES)
    try:
        return model.model_validate(msgspec.json.decode(body))
    except ValidationError as error:
        raise invalid(error.errors(include_input=False)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if re.search(rb"NaN|Infinity", body):
            raise InputError("The body holds NaN or Infinity: JSON has neither. Missing is null.") from None
        reason = error if isinstance(error, msgspec.DecodeError) else "it is not UTF-8"
        raise InputError(f"The body is not valid JSON ({reason}).", "invalid_json") from None
    except RecursionError:
        raise InputError("The body's JSON is nested too deeply.", "invalid_json") from None


def as_table(rows: Any, name: str, *, nullable: bool = False) -> np.ndarray:
    """JSON's rows of numbers as float64 (rows, width). If `nullable`, null is NaN, and so is a null row.

    pydantic would take ten times as long, and list every wrong value.
    """
    if not isinstance(rows, list):
        raise InputError(f"{name} must be a list of rows of numbers.", "wrong_shape")
    kind: Any = list[float | None] | None if nullable else list[float]
    table = None
    for number, given in enumerate(rows):
        try:
            row = msgspec.convert(given, kind)
        except msgspec.ValidationError as error:
            raise InputError(f"Row {number} of {name} must be a list of numbers. {error}.") from None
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
