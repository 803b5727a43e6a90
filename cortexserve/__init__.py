"""What users' own scripts import: the client, wire formats, file readers and simulators. No torch."""

from typing import TYPE_CHECKING, Any

from cortexserve.errors import (
    AuthenticationError,
    ConflictError,
    CortexServeError,
    ForbiddenError,
    InputError,
    LimitError,
    NotFoundError,
    OverloadedError,
    UnavailableError,
)

if TYPE_CHECKING:
    from cortexserve.client import Client

__version__ = "0.1.0"
__all__ = [
    "AuthenticationError",
    "Client",
    "ConflictError",
    "CortexServeError",
    "ForbiddenError",
    "InputError",
    "LimitError",
    "NotFoundError",
    "OverloadedError",
    "UnavailableError",
]


def __getattr__(name: str) -> Any:
    """The client loads on first use, so that training needs neither httpx nor websockets."""
    if name == "Client":
        from cortexserve.client import Client

        return Client
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
