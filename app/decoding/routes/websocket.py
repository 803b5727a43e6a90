"""`WS /decode/stream`: binary frames on the same sessions and scheduler as `/decode`."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from typing import Annotated, Any

import msgspec
import numpy as np
from fastapi import APIRouter, Query, WebSocket, WebSocketDisconnect

from app.decoding.queries import LiveQuery
from app.http.errors import counted
from app.service import Service, service_of
from cortexserve.errors import InputError, LimitError, OverloadedError
from cortexserve.wire import limits
from cortexserve.wire.decoding import Decoded, Status
from cortexserve.wire.frames import pack_frame, unpack_frame

router = APIRouter()

BACKLOG_BYTES = 16 * limits.MIB
MIN_BACKLOG_FRAMES = 4


@router.websocket("/decode/stream")
async def decode_frames(socket: WebSocket, query: Annotated[LiveQuery, Query()]) -> None:
    service = service_of(socket)
    session = (await service.sessions.find(query.session_id, query.decoder)).session
    await socket.accept()
    status = session.status()
    connection = _Connection(service, socket, query, status)
    answering = asyncio.create_task(connection.answer_frames())
    try:
        with suppress(WebSocketDisconnect):
            await connection.tell("ready", **vars(status), next=session.next)
            await connection.read_frames()
    finally:
        answering.cancel()


class _Connection:
    """Frames are read as they come and answered in order. Reading ahead is what makes a backlog visible:
    left in the socket, it would grow into lag that no one is told of."""

    def __init__(self, service: Service, socket: WebSocket, query: LiveQuery, status: Status) -> None:
        self._service, self._socket, self._query = service, socket, query
        self._backlog: deque[tuple[float, int, Any]] = deque()
        self._backlog_bytes = 0
        self._arrived = asyncio.Event()
        self._status, self._news = status, _news(status)

    async def read_frames(self) -> None:
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            frame, start = message.get("bytes"), None
            try:
                if frame is None:
                    raise InputError("Send bins as binary frames, not text.", "bad_frame")
                start, counts = unpack_frame(frame, "u1")
                self._admit(start, len(frame))
            except (InputError, LimitError, OverloadedError) as error:
                await self._refuse(start, error)
            else:
                self._backlog.append((time.monotonic(), start, counts))
                self._backlog_bytes += counts.size
                self._arrived.set()

    def _admit(self, start: int, size: int) -> None:
        if size > limits.FRAME_BYTES:
            raise LimitError("A frame holds at most 1 MiB: split it.")
        if start > limits.LAST_START:
            raise InputError("start is over 2^53: is it little-endian?", "bad_frame")
        if len(self._backlog) >= MIN_BACKLOG_FRAMES:
            step_s = self._service.sessions.runner(self._status.decoder).step_s
            lag_s = max(time.monotonic() - self._backlog[0][0], len(self._backlog) * step_s)
            if lag_s > self._service.settings.max_lag_s or self._backlog_bytes > BACKLOG_BYTES:
                raise OverloadedError("Frames arrive faster than they are answered, so this one was dropped.")

    async def answer_frames(self) -> None:
        sessions, query = self._service.sessions, self._query
        # Sending fails only once the socket has closed, which ends the reading too.
        with suppress(WebSocketDisconnect, RuntimeError):
            while await self._arrived.wait():
                _, start, counts = self._backlog.popleft()
                self._backlog_bytes -= counts.size
                if not self._backlog:
                    self._arrived.clear()
                try:
                    answer = await sessions.decode(query, counts, start, _as_it_is)
                except Exception as error:
                    await self._refuse(start, error)
                else:
                    await self._send(answer, counts.size // len(answer.emg))

    async def _send(self, answer: Decoded, units: int) -> None:
        if answer.missed:
            await self.tell("gap", start=answer.start, missed=answer.missed)
        if (news := _news(answer)) != self._news or units != self._status.units:
            # Without a word of its bin size, the client keeps the one that it knows.
            self._news = news
            self._status = Status(
                answer.decoder, units, answer.muscles, None, answer.calibrated, answer.drift
            )
            told = {name: value for name, value in vars(self._status).items() if value is not None}
            await self.tell("status", start=answer.start, **told)
        await self._socket.send_bytes(pack_frame(answer.start, np.asarray(answer.emg)))

    async def _refuse(self, start: int | None, error: Exception) -> None:
        refusal = counted(error)
        await self.tell("error", start=start, status=refusal.status, **refusal.as_json())

    async def tell(self, kind: str, **fields: Any) -> None:
        await self._socket.send_text(msgspec.json.encode({"type": kind, **fields}).decode())


def _as_it_is(answer: Decoded) -> Decoded:
    return answer


def _news(told: Status | Decoded) -> tuple[Any, ...]:
    """What is worth a text frame when it changes. The shift wanders, so only its tenths count."""
    drift, tenths = told.drift, int((told.drift.shift or 0) * 10)
    return (
        told.decoder,
        told.calibrated,
        told.muscles,
        drift.reason,
        drift.silent_units,
        drift.noisy_units,
        tenths,
    )
