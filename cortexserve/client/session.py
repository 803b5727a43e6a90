"""One rig's session in the service."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cortexserve.client.recovery import Sender
from cortexserve.client.transport import Transport, check_seconds, encode, parse
from cortexserve.counts import as_counts
from cortexserve.errors import LimitError, NotFoundError
from cortexserve.session import BaseSession
from cortexserve.wire import limits
from cortexserve.wire.decoding import (
    CalibrationReport,
    CalibrationRequest,
    Drift,
    FeedbackReport,
    History,
    HistoryEntry,
    Status,
    check_name,
)

# Within the service's limits at its widest: 1,024 units in, and 128 muscles out.
MAX_CHUNK_BINS = 65_536
# Decoders differ a thousandfold in speed, so chunks grow only while they take less than this.
QUICK_CHUNK_S = 0.5


class Session(BaseSession):
    """Made by `Client.session`. One thread may decode in it, while another calibrates or gives feedback."""

    def __init__(
        self,
        transport: Transport,
        session_id: str,
        decoder: str | None,
        reuse: bool,
        uncalibrated: bool,
        step_timeout_s: float,
    ) -> None:
        check_seconds(step_timeout_s=step_timeout_s)
        self.id = check_name("A session id", session_id)
        self._transport, self._step_timeout_s = transport, step_timeout_s
        self._path, self._choice = f"/sessions/{session_id}", {} if decoder is None else {"decoder": decoder}
        self._sender = Sender(transport, {"session_id": session_id, **self._choice}, reuse, uncalibrated)

    @property
    def drift(self) -> Drift:
        return self._sender.status.drift

    @property
    def next(self) -> int:  # type: ignore[override]
        """The number of the next bin."""
        return self.info()["next"] if self._sender.next is None else self._sender.next

    @property
    def recoveries(self) -> int:
        """How often the service had lost its place, and was sent the recent bins again."""
        return self._sender.recoveries

    def step(self, spikes: ArrayLike) -> np.ndarray:
        """Decode live: counts (units,) to float32 EMG (muscles,), or up to 256 rows of one to the other.

        After UnavailableError or OverloadedError go on with the next bin: this one is sent along with it.
        """
        counts = as_counts(spikes)
        if len(counts) > limits.REPEAT_BINS:
            raise LimitError(f"A step holds at most {limits.REPEAT_BINS} bins: use decode() for more.")
        emg = self._sender.send("socket", counts, self._step_timeout_s)
        return emg if np.ndim(spikes) == 2 else emg[0]

    def decode(self, spikes: ArrayLike, progress: Callable[[int], object] | None = None) -> np.ndarray:
        counts, parts = as_counts(spikes), []
        first, size = 0, limits.REPEAT_BINS
        while first < len(counts):
            began = time.monotonic()
            chunk = counts[first : first + size]
            parts.append(self._sender.send("http", chunk, self._transport.retry_s))
            first += len(chunk)
            if time.monotonic() - began < QUICK_CHUNK_S:
                size = min(4 * size, MAX_CHUNK_BINS)
            if progress:
                progress(len(chunk))
        return np.concatenate(parts)

    def status(self) -> Status:
        if self._sender.status.units is None:
            self._sender.look()
        return self._sender.status

    def info(self) -> dict[str, Any]:
        return self._transport.json("GET", self._path)

    def calibrations(self) -> list[HistoryEntry]:
        return self._transport.json("GET", f"{self._path}/calibrations", kind=History).calibrations

    def undo(self) -> HistoryEntry:
        """It is never retried, since twice would go back two."""
        entry = parse(self._transport.once("POST", f"{self._path}/undo").content, HistoryEntry)
        self._sender.hear(self.info())
        return entry

    def reset(self) -> None:
        self._sender.forget()
        try:
            self._transport.request("POST", f"{self._path}/reset")
        except NotFoundError as error:
            if error.code != "no_session":
                raise

    def delete(self) -> None:
        self._sender.forget()
        self._sender.status = Status()
        self._transport.request("DELETE", self._path)

    def close(self) -> None:
        """Close the socket. The service keeps the session, and another step opens a new one."""
        self._sender.disconnect()

    def _calibrate(self, request: CalibrationRequest) -> CalibrationReport:
        query = {"session_id": self.id, **self._choice}
        report = self._transport.json("POST", "/calibrate", request, CalibrationReport, params=query)
        if report.applied:
            self._sender.hear(self.info())
        return report

    def _feedback(
        self, start: int, emg: np.ndarray, muscles: list[str] | None, learn: bool
    ) -> FeedbackReport:
        """Tried once, since it is soon too late for and a rig must not wait. It may come from any thread."""
        query = {"session_id": self.id, "learn": str(learn).lower()}
        body = encode({"start": start, "emg": emg, "muscles": muscles})
        answer = self._transport.once("POST", "/feedback", params=query, timeout=self._step_timeout_s, **body)
        return parse(answer.content, FeedbackReport)

    def _skip(self, bins: int) -> None:
        self._sender.skip(bins)

    def _export(self) -> bytes:
        return self._transport.request("GET", f"{self._path}/calibration").content

    def _import(self, content: bytes) -> None:
        path, headers = f"{self._path}/calibration", {"content-type": "application/octet-stream"}
        view = self._transport.json("PUT", path, content=content, headers=headers, params=self._choice)
        self._sender.hear(view)
