"""Who may use the service."""

import hmac
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.types import Scope

from app.settings import Settings
from cortexserve.errors import AuthenticationError, ForbiddenError

PROBES = ("/healthz", "/readyz")
PROXY_HEADERS = frozenset([b"x-forwarded-for", b"x-real-ip", b"forwarded"])


def check_access(settings: Settings, scope: Scope, headers: dict[bytes, bytes]) -> None:
    path, host, origin = scope["path"], headers.get(b"host", b""), headers.get(b"origin")
    if path in PROBES:
        return
    if origin is not None and origin.partition(b"://")[2].lower() != host.lower():
        raise ForbiddenError("A page from another origin may not use this service.", "cross_origin")
    if settings.api_key:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        right = hmac.compare_digest(token.strip(), settings.api_key.get_secret_value().encode())
        if not (right and scheme.lower() == b"bearer") and not _is_console_file(scope):
            raise AuthenticationError("Send the API key in the header 'Authorization: Bearer KEY'.")
    elif not settings.proxy_authenticates:
        if _is_another_machine((scope.get("client") or ("",))[0]):
            raise ForbiddenError("With no CORTEXSERVE_API_KEY set, the service answers its own machine only.")
        # A proxy on this machine speaks for others, and the server may have taken the peer from its header.
        if not PROXY_HEADERS.isdisjoint(headers):
            raise ForbiddenError(
                "This request came through a proxy. Set CORTEXSERVE_API_KEY, or pass --proxy-authenticates."
            )
        if not _names_this_machine(host, (scope.get("server") or ("",))[0]):
            raise ForbiddenError(
                "With no CORTEXSERVE_API_KEY set, address the service as localhost or 127.0.0.1.",
                "wrong_host",
            )


def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _is_console_file(scope: Scope) -> bool:
    path = scope["path"]
    return scope.get("method") in ("GET", "HEAD") and (path in ("/", "/docs") or path.startswith("/console/"))


@lru_cache(maxsize=256)
def _is_another_machine(peer: str) -> bool:
    """A peer with no IP address is a Unix socket or a caller in this process."""
    return ("." in peer or ":" in peer) and not is_loopback(peer)


@lru_cache(maxsize=256)
def _names_this_machine(host: bytes, own_address: str) -> bool:
    """A page can point its own domain at 127.0.0.1, and then shares our origin but not our Host."""
    try:
        name = urlsplit("//" + host.decode("latin-1")).hostname or ""
    except ValueError:
        return False
    return name == own_address or is_loopback(name)
