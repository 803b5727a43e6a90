"""The client: one service, its decoding sessions and its connectome model."""

import ssl
from typing import Any, Self

from cortexserve.client.connectomes import ConnectomeRoutes
from cortexserve.client.session import Session
from cortexserve.client.transport import Transport


class Client(ConnectomeRoutes):
    """`url` is CORTEXSERVE_URL by default, or else http://127.0.0.1:8000; `api_key` is CORTEXSERVE_API_KEY.

    `timeout_s` is the wait for an answer to a request. `retry_s` is how long a request is tried again while
    a service that has answered before is away or overloaded. `ssl_context` is for a private authority.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        timeout_s: float = 300.0,
        retry_s: float = 30.0,
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        self._transport = Transport(url, api_key, timeout_s, retry_s, ssl_context)
        self._sessions: list[Session] = []

    def session(
        self,
        session_id: str,
        *,
        decoder: str | None = None,
        reuse: bool = False,
        uncalibrated: bool = False,
        step_timeout_s: float = 30.0,
    ) -> Session:
        """The session of this name, which its first use creates. One that is running goes on where it is.

        `decoder` names the one to calibrate on, if the service has several; the session then stays with it.
        `reuse` lets decoding begin on a calibration over 12 hours old, and `uncalibrated` on none.
        `step_timeout_s` is the longest that a step may take, with all its retries.
        """
        self._sessions.append(
            Session(self._transport, session_id, decoder, reuse, uncalibrated, step_timeout_s)
        )
        return self._sessions[-1]

    def sessions(self) -> list[dict[str, Any]]:
        """The sessions in the memory of the replica that answers, and those that are only stored."""
        return self._transport.json("GET", "/sessions")["sessions"]

    def models(self) -> dict[str, Any]:
        """What is served, on which device, and whether the decoder keeps up there."""
        return self._transport.json("GET", "/models")

    def close(self) -> None:
        for session in self._sessions:
            session.close()
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
