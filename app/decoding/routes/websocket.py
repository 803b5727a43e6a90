"""`WS /decode/stream`: binary frames on the same sessions and scheduler as `/decode`."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from typing import Any

import msgspec
from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from app.decoding.live import Answer
from app.decoding.routes.queries import StreamQuery, read_query
from app.http.errors import counted
from app.service import Service, service_of
from cortexserve.errors import InputError, LimitError, OverloadedError
from cortexserve.wire import limits
from cortexserve.wire.frames import pack_frame, unpack_frame
from models.emg.drift import Drift

router = APIRouter()

BACKLOG_BYTES = 16 * limits.MIB
MIN_BACKLOG_FRAMES = 4


@router.websocket("/decode/stream")
async def stream(socket: WebSocket) -> None:
    service, query = service_of(socket), read_query(socket, StreamQuery)
    session = await service.decoding.find(query.session_id)
    await socket.accept()
    connection = _Connection(service, socket, query)
    hello: dict[str, Any] = dict.fromkeys(["units", "muscles", "bin_size_s"]) | {
        "next": 0,
        "calibrated": False,
    }
    if session:
        layout = session.calibration.layout
        hello.update(units=session.calibration.width, muscles=layout.muscles, bin_size_s=layout.bin_size_s)
        hello.update(next=session.next, calibrated=session.fit is not None)
        connection.status = _status(hello["calibrated"], hello["units"], layout.muscles, Drift())
    answering = asyncio.create_task(connection.answer_frames())
    try:
        with suppress(WebSocketDisconnect):
            await connection.tell("ready", **hello)
            await connection.read_frames()
    finally:
        answering.cancel()


class _Connection:
    """Frames are read as they come and answered in order. Reading ahead is what makes a backlog visible:
    left in the socket, it would grow into lag that no one is told of."""

    def __init__(self, service: Service, socket: WebSocket, query: StreamQuery) -> None:
        self._service, self._socket, self._query = service, socket, query
        self._backlog: deque[tuple[float, int, Any]] = deque()
        self._backlog_bytes = 0
        self._arrived = asyncio.Event()
        self.status: tuple[Any, ...] = ()

    async def read_frames(self) -> None:
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            frame, start = message.get("bytes"), None
            try:
                if frame is None:
                    raise InputError("Send bins as binary frames, not text.", "bad_frame")
                start, counts = unpack_frame(frame, "u1")
                self._admit(start, len(frame))
            except (InputError, LimitError, OverloadedError) as error:
                await self.tell("error", start=start, **counted(error).as_json())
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
            lag_s = max(
                time.monotonic() - self._backlog[0][0], len(self._backlog) * self._service.runner.step_s
            )
            if lag_s > self._service.settings.max_lag_s or self._backlog_bytes > BACKLOG_BYTES:
                raise OverloadedError("Frames arrive faster than they are answered, so this one was dropped.")

    async def answer_frames(self) -> None:
        decoding, query = self._service.decoding, self._query
        over_gaps = query.on_gap == "continue"
        # Sending fails only once the socket has closed, which ends the reading too.
        with suppress(WebSocketDisconnect, RuntimeError):
            while await self._arrived.wait():
                _, start, counts = self._backlog.popleft()
                self._backlog_bytes -= counts.size
                if not self._backlog:
                    self._arrived.clear()
                try:
                    answer = await decoding.decode(query.session_id, counts, start, over_gaps, query.reuse)
                except Exception as error:
                    await self.tell("error", start=start, **counted(error).as_json())
                else:
                    await self._send(answer)

    async def _send(self, answer: Answer) -> None:
        if answer.missed:
            await self.tell("gap", start=answer.start, missed=answer.missed)
        status = _status(answer.calibrated, answer.units, answer.muscles, answer.drift)
        if status != self.status:
            self.status = status
            names = "start", "calibrated", "units", "muscles", "drift"
            await self.tell("status", **{name: getattr(answer, name) for name in names})
        await self._socket.send_bytes(pack_frame(answer.start, answer.emg))

    async def tell(self, kind: str, **fields: Any) -> None:
        await self._socket.send_text(msgspec.json.encode({"type": kind, **fields}).decode())


def _status(calibrated: bool, units: int, muscles: tuple[str, ...], drift: Drift) -> tuple[Any, ...]:
    """What is worth a text frame when it changes. The shift wanders, so only its tenths count."""
    tenths = int((drift.shift or 0) * 10)
    return calibrated, units, muscles, drift.reason, drift.silent_units, drift.noisy_units, tenths
