"""Query strings, parsed into Structs."""

from functools import lru_cache
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import parse_qsl

import msgspec
from msgspec import Meta, Struct
from starlette.requests import HTTPConnection

from cortexserve.errors import InputError
from cortexserve.wire import limits

SESSION_PATTERN = r"^[A-Za-z0-9._-]{1,64}$"

BinNumber = Annotated[int, Meta(ge=0, le=limits.LAST_START, description="The number of the first bin")]

Query = TypeVar("Query")


class SessionQuery(Struct, frozen=True, forbid_unknown_fields=True):
    session_id: Annotated[str, Meta(pattern=SESSION_PATTERN, examples=["example"])]

    def __post_init__(self) -> None:
        # The pattern's $ lets a final line break through, and no URL's path can hold a name of dots alone.
        if self.session_id.endswith("\n") or self.session_id in (".", ".."):
            raise ValueError("session_id")


class StreamQuery(SessionQuery, frozen=True):
    on_gap: Annotated[Literal["refuse", "continue"], Meta(description="What to do if bins are missing")] = (
        "refuse"
    )
    reuse: Annotated[bool, Meta(description="Start even on a calibration over 12 hours old")] = False


def read_query(connection: HTTPConnection, kind: type[Query]) -> Query:
    return _parse(connection.scope["query_string"], kind)  # type: ignore[arg-type]


@lru_cache(maxsize=8192)
def _parse(query: bytes, kind: Any) -> Any:
    try:
        return msgspec.convert(dict(parse_qsl(query.decode("latin-1"))), kind, strict=False)
    except msgspec.ValidationError as error:
        problem = str(error)
        if "unknown field" in problem:
            problem = f"It takes only {', '.join(kind.__struct_fields__)}"
        elif "session_id" in problem:
            problem = "It needs a session_id of 1 to 64 letters, digits, '.', '_' or '-'"
        elif "enum" in problem:
            problem = f"The value of {problem.rpartition('$.')[2].strip('`')} is not one of its choices"
        raise InputError(f"The query does not fit this route (see /docs). {problem[:200]}.") from None
