"""`WS /decode/stream`: binary frames on the same sessions and scheduler as `/decode`."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from fastapi import APIRouter, Query, WebSocket, WebSocketDisconnect

from app.decoding.express import Bin, Express
from app.decoding.learning import take_feedback
from app.decoding.queries import SocketQuery
from app.decoding.routes.feedback import FeedbackBody, parse_feedback
from app.decoding.sessions import sessions_of
from app.decoding.watching import watch_of
from app.http.errors import counted
from app.http.protocols import DIRECT
from cortexserve.errors import InputError, LimitError, OverloadedError
from cortexserve.wire import limits
from cortexserve.wire.decoding import Decoded, Status
from cortexserve.wire.frames import START_BYTES, pack_frame, unpack_frame

router = APIRouter()

BACKLOG_BYTES = 16 * limits.MIB
MIN_BACKLOG_FRAMES = 4


class FeedbackFrame(FeedbackBody):
    type: Literal["feedback"]
    learn: bool | None = None


@router.websocket("/decode/stream")
async def decode_frames(socket: WebSocket, query: Annotated[SocketQuery, Query()]) -> None:
    session = (await sessions_of(socket).find(query.session_id, query.decoder)).session
    await socket.accept()
    status = session.status()
    connection = _Connection(socket, query, status)
    answering = asyncio.create_task(connection.answer_frames())
    try:
        with suppress(WebSocketDisconnect):
            await connection.send([_text("ready", **vars(status), next=session.next)])
            await connection.read_frames()
    finally:
        answering.cancel()


class _Connection:
    """Frames are read as they come and answered in order. Reading ahead is what makes a backlog visible:
    left in the socket, it would grow into lag that no one is told of."""

    def __init__(self, socket: WebSocket, query: SocketQuery, status: Status) -> None:
        self._sessions, self._socket, self._query = sessions_of(socket), socket, query
        self._backlog: deque[tuple[float, int | None, Any]] = deque()
        self._backlog_bytes = 0
        self._behind = asyncio.Event()
        self._decoder, self._drift, self._news = status.decoder, status.drift, _news(status, status.units)
        self._express: Express = socket.app.state.service.express
        self._direct: Any = socket.scope.get("extensions", {}).get(DIRECT)

    async def read_frames(self) -> None:
        if self._direct:
            self._direct.take_frame = self._offer
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            frame, start = message.get("bytes"), None
            try:
                if frame is None:
                    self._queue_feedback(message["text"].encode())
                    continue
                start, counts = unpack_frame(frame, "u1")
                self._admit(start, len(frame))
            except (InputError, LimitError, OverloadedError) as error:
                await self.send([_refusal(start, error)])
            else:
                self._queue(start, counts)

    def _queue_feedback(self, text: bytes) -> None:
        """It waits behind the bins before it, which it may be for."""
        if b'"feedback"' not in text:
            raise InputError('Send bins as binary frames. Text is JSON with "type": "feedback".', "bad_frame")
        self._admit(0, len(text))
        self._queue(None, np.frombuffer(text, np.uint8))

    def _offer(self, frame: bytes) -> bool:
        if self._behind.is_set() or len(frame) <= START_BYTES:
            return False
        start, counts = unpack_frame(frame, "u1")
        bin_ = self._query, counts, start, time.perf_counter()
        return start <= limits.LAST_START and self._express.offer(bin_, self._tell)

    def _tell(self, bin_: Bin, answer: Decoded | None) -> None:
        _, counts, start, _ = bin_
        if answer:
            self._direct.send_now(self._frames(answer, counts.size))
        else:
            self._queue(start, counts)

    def _queue(self, start: int | None, counts: np.ndarray) -> None:
        self._backlog.append((time.monotonic(), start, counts))
        self._backlog_bytes += counts.size
        self._behind.set()

    def _admit(self, start: int, size: int) -> None:
        if size > limits.FRAME_BYTES:
            raise LimitError("A frame holds at most 1 MiB: split it.")
        if start > limits.LAST_START:
            raise InputError("start is over 2^53: is it little-endian?", "bad_frame")
        if len(self._backlog) >= MIN_BACKLOG_FRAMES:
            step_s = self._sessions.runner(self._decoder).step_s
            lag_s = max(time.monotonic() - self._backlog[0][0], len(self._backlog) * step_s)
            if lag_s > self._sessions.settings.max_lag_s or self._backlog_bytes > BACKLOG_BYTES:
                raise OverloadedError("Frames arrive faster than they are answered, so this one was dropped.")

    async def answer_frames(self) -> None:
        # Sending fails only once the socket has closed, which ends the reading too.
        with suppress(WebSocketDisconnect, RuntimeError):
            while await self._behind.wait():
                _, start, counts = self._backlog.popleft()
                self._backlog_bytes -= counts.size
                answering = self._hear(counts.tobytes()) if start is None else self._decode(start, counts)
                await self.send(await answering)
                if not self._backlog:
                    self._behind.clear()

    async def _decode(self, start: int, counts: np.ndarray) -> list[bytes | str]:
        try:
            answer = await self._sessions.decode(self._query, counts, start, _as_it_is)
        except Exception as error:
            watch_of(self._socket).refused(self._query.session_id, error)
            return [_refusal(start, error)]
        return self._frames(answer, counts.size // len(answer.emg))

    async def _hear(self, text: bytes) -> list[bytes | str]:
        start = None
        try:
            frame = await parse_feedback(self._sessions, text, FeedbackFrame)
            start, learn = frame.start, self._query.learn if frame.learn is None else frame.learn
            name = self._query.session_id
            report = await take_feedback(self._sessions, name, start, frame.emg, frame.muscles, learn)
        except Exception as error:
            return [_refusal(start, error, feedback=True)]
        return [_text("feedback", start=start, **vars(report))]

    async def send(self, frames: list[bytes | str]) -> None:
        for frame in frames:
            kind = "text" if isinstance(frame, str) else "bytes"
            await self._socket.send({"type": "websocket.send", kind: frame})

    def _frames(self, answer: Decoded, units: int) -> list[bytes | str]:
        frames: list[bytes | str] = []
        if answer.missed:
            frames.append(_text("gap", start=answer.start, missed=answer.missed))
        # Whatever else is news comes with a new monitor of drift.
        if answer.drift is not self._drift and (news := _news(answer, units)) != self._news:
            self._decoder, self._news = answer.decoder, news
            names = "start", "decoder", "calibrated", "muscles", "drift"
            frames.append(_text("status", units=units, **{name: getattr(answer, name) for name in names}))
        self._drift = answer.drift
        return [*frames, pack_frame(answer.start, np.asarray(answer.emg))]


def _text(kind: str, **fields: Any) -> str:
    return msgspec.json.encode({"type": kind, **fields}).decode()


def _refusal(start: int | None, error: Exception, **fields: Any) -> str:
    refusal = counted(error)
    return _text("error", start=start, status=refusal.status, **refusal.as_json(), **fields)


def _as_it_is(answer: Decoded) -> Decoded:
    """A long frame's is written in a worker, to which no lambda can be sent."""
    return answer


def _news(told: Status | Decoded, units: int | None) -> tuple[Any, ...]:
    """What is worth a text frame when it changes. The shift wanders, so only its tenths count."""
    drift = told.drift
    faults = drift.reason, drift.signal_lost, drift.silent_units, drift.noisy_units
    return told.decoder, told.calibrated, units, told.muscles, faults, int((drift.shift or 0) * 10)
