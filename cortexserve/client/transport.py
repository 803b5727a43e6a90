"""HTTP to the service: its address and key, retries, and every failure as one of our errors."""

import math
import os
import ssl
import time
from typing import Any

import httpx
import msgspec
import numpy as np

from cortexserve.errors import (
    CortexServeError,
    InputError,
    OverloadedError,
    UnavailableError,
    class_of,
    from_json,
)
from cortexserve.wire import limits

DEFAULT_URL = "http://127.0.0.1:8000"
CONNECT_S = 5.0
# Under uvicorn's default of 5 s, so that the server never closes a connection as we reuse it.
KEEP_ALIVE_S = 4.0
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.005, 0.25


def refusal(status: int, body: bytes) -> CortexServeError:
    """The error that an answer stands for, with the service's code and fields."""
    try:
        return from_json(status, msgspec.json.decode(body, type=dict))
    except (msgspec.DecodeError, UnicodeDecodeError, KeyError, TypeError):
        stranger = f"A proxy or another program answered with HTTP {status}: check the URL."
        return class_of(status)(stranger, "bad_answer")


def parse(text: bytes | str, kind: Any = dict) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise CortexServeError("The answer is not cortexserve's: check the URL.", "bad_answer") from None


def encode(body: Any) -> dict[str, Any]:
    """The options of a request with this JSON body."""
    content = msgspec.json.encode(body, enc_hook=np.ndarray.tolist)
    limits.check_body(len(content), limits.JSON_BYTES)
    return {"content": content, "headers": {"content-type": "application/json"}}


def check_seconds(**times: float) -> None:
    for name, seconds in times.items():
        if not 0 < seconds < math.inf:
            raise InputError(f"{name} must be a finite number of seconds above 0.")


class Retries:
    """Pauses that grow, up to a deadline."""

    def __init__(self, seconds: float) -> None:
        self._deadline, self._pause = time.monotonic() + seconds, FIRST_PAUSE_S

    @property
    def left_s(self) -> float:
        return self._deadline - time.monotonic()

    def pause(self) -> bool:
        """Wait before another try, or return False if there is no time for one."""
        if self.left_s <= 2 * self._pause:
            return False
        time.sleep(self._pause)
        self._pause = min(2 * self._pause, LONGEST_PAUSE_S)
        return True


class Transport:
    def __init__(
        self,
        url: str | None,
        api_key: str | None,
        timeout_s: float,
        retry_s: float,
        ssl_context: ssl.SSLContext | None,
    ) -> None:
        check_seconds(timeout_s=timeout_s, retry_s=retry_s)
        self.url = _address(url or os.environ.get("CORTEXSERVE_URL") or DEFAULT_URL)
        key = (os.environ.get("CORTEXSERVE_API_KEY", "") if api_key is None else api_key).strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError("The API key may hold only printable ASCII characters.")
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.tls = (ssl_context or ssl.create_default_context()) if self.url.scheme == "https" else None
        self.timeout_s, self.retry_s = timeout_s, retry_s
        #: Only a service that has answered is waited for: a wrong address should fail at once.
        self.reached = False
        self._http = httpx.Client(
            base_url=self.url,
            headers=self.headers,
            verify=self.tls or False,
            timeout=httpx.Timeout(timeout_s, connect=min(CONNECT_S, timeout_s)),
            limits=httpx.Limits(keepalive_expiry=KEEP_ALIVE_S),
            # The socket goes direct, and a session's bins and requests must take the same way.
            trust_env=False,
        )

    def close(self) -> None:
        self._http.close()

    def check_open(self) -> None:
        if self._http.is_closed:
            raise InputError("This client is closed: make a new one.", "closed")

    def json(self, method: str, path: str, body: Any = None, kind: Any = dict, **options: Any) -> Any:
        if body is not None:
            options |= encode(body)
        return parse(self.request(method, path, **options).content, kind)

    def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Send a request that does no harm if it arrives twice, until the service takes or refuses it."""
        retries = Retries(self.retry_s)
        while True:
            try:
                return self.once(method, path, **options)
            except (UnavailableError, OverloadedError):
                if not (self.reached and retries.pause()):
                    raise

    def once(self, method: str, path: str, **options: Any) -> httpx.Response:
        self.check_open()
        try:
            response = self._http.request(method, path, **options)
        except (httpx.HTTPError, UnicodeError) as error:
            raise self.failure(error) from error
        self.reached = True
        if not response.is_success:
            raise refusal(response.status_code, response.content)
        return response

    def failure(self, cause: Exception | str) -> UnavailableError:
        """The error for a request, or a socket, that got no answer."""
        if isinstance(cause, TimeoutError | httpx.ReadTimeout | httpx.WriteTimeout):
            slow = f"The service at {self.url} did not answer in time. Check its load, or raise the time-out."
            return UnavailableError(slow, "timeout")
        if "CERTIFICATE_VERIFY_FAILED" in str(cause):  # httpx keeps only the text of ssl's error
            return UnavailableError(
                f"The certificate of {self.url} is not trusted ({cause}). Name its authority's file in "
                "SSL_CERT_FILE.",
                "untrusted_certificate",
            )
        return UnavailableError(
            f"No service answers at {self.url} ({str(cause) or type(cause).__name__}). Start one with "
            "`cortexserve serve` in another terminal, or give the URL of one that runs.",
            "unreachable",
        )


def _address(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        valid = url.scheme in ("http", "https") and url.host and 0 < (url.port or 80) < 2**16
    except (httpx.InvalidURL, UnicodeError):
        valid = False
    if not valid or url.userinfo or url.query or url.fragment:
        raise InputError(f"The URL must be like {DEFAULT_URL}, with no password or query in it.")
    return url
