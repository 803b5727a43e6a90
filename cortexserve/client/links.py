"""The two ways that bins travel: frames on a WebSocket, and .npy over HTTP. Each makes one try."""

from collections.abc import Callable
from typing import Any, Protocol
from urllib.parse import urlencode

import numpy as np

from cortexserve.client.live import LiveSocket
from cortexserve.client.transport import Transport, parse
from cortexserve.errors import CortexServeError, NotFoundError, from_json
from cortexserve.wire.frames import FIELDS_HEADER, NPY_TYPE, pack_frame, pack_npy, unpack_frame, unpack_npy

Query = Callable[[], dict[str, str]]
Listener = Callable[[dict[str, Any]], None]


class Link(Protocol):
    """Both tell a listener what they hear of the session's status. HTTP has its own time-outs."""

    def locate(self, deadline: float) -> int:
        """The number of the bin that the service expects next."""

    def send(self, start: int, counts: np.ndarray, deadline: float) -> tuple[np.ndarray, int]:
        """The EMG, flat, and how many bins the service skipped just before `start`."""


class SocketLink:
    def __init__(self, transport: Transport, query: Query, listener: Listener) -> None:
        self._transport, self._query, self._listener = transport, query, listener
        self.socket: LiveSocket | None = None

    def locate(self, deadline: float) -> int:
        self.close()
        self.socket = LiveSocket(self._transport, urlencode(self._query()), deadline)
        ready = self.socket.receive(deadline)
        if isinstance(ready, bytes) or "next" not in ready:
            raise CortexServeError("The socket is not cortexserve's: check the URL.", "bad_answer")
        self._listener(ready)
        return ready["next"]

    def send(self, start: int, counts: np.ndarray, deadline: float) -> tuple[np.ndarray, int]:
        assert self.socket
        message, missed = self.socket.exchange(pack_frame(start, counts), deadline), 0
        while isinstance(message, dict):
            kind = message.pop("type", None)
            if kind == "error":
                raise from_json(message.pop("status"), message)
            if kind == "gap":
                missed = message["missed"]
            elif kind == "status":
                self._listener(message)
            message = self.socket.receive(deadline)
        return unpack_frame(message, "<f4")[1], missed

    def close(self) -> None:
        if self.socket:
            self.socket.close()
        self.socket = None


class HttpLink:
    def __init__(self, transport: Transport, query: Query, listener: Listener) -> None:
        self._transport, self._query, self._listener = transport, query, listener

    def locate(self, deadline: float) -> int:
        path = f"/sessions/{self._query()['session_id']}"
        try:
            view = parse(self._transport.once("GET", path).content)
        except NotFoundError as error:
            if error.code != "no_session":
                raise
            view = {"next": 0, "calibrated": False}
        self._listener(view)
        return view["next"]

    def send(self, start: int, counts: np.ndarray, deadline: float) -> tuple[np.ndarray, int]:
        response = self._transport.once(
            "POST",
            "/decode",
            params=self._query() | {"start": str(start)},
            content=pack_npy(counts),
            headers={"content-type": NPY_TYPE},
        )
        fields = parse(response.headers.get(FIELDS_HEADER, ""))
        self._listener(fields)
        return unpack_npy(response.content).ravel(), fields["missed"]
