"""`/sessions`: looking at sessions, resetting and deleting them, and moving calibrations."""

import asyncio
import time
from datetime import UTC, datetime
from typing import Annotated

import msgspec
from fastapi import APIRouter, Path, Query, Request, Response
from msgspec import Struct

from app.decoding.live import Fit, Session
from app.decoding.routes.decode import Table
from app.decoding.routes.queries import SESSION_PATTERN
from app.http.bodies import json_response, read_body, write_rows
from app.http.openapi import BINARY, documented
from app.service import service_of
from cortexserve.errors import NotFoundError
from cortexserve.wire import limits
from models.emg.calibration.files import dump_calibration, load_calibration
from models.emg.calibration.fitting import Report
from models.emg.drift import Drift

router = APIRouter(prefix="/sessions", tags=["sessions"])

Name = Annotated[str, Path(pattern=SESSION_PATTERN, examples=["example"])]
FILE = {"application/octet-stream": BINARY}


class RecentBins(Struct):
    start: int
    spikes: Table
    emg: Table


class SessionView(Struct):
    """`next` is the number of the next bin. `latency_ms` is the last request's time in the decoder's queue
    and in the decoder."""

    session_id: str
    next: int
    units: int
    muscles: tuple[str, ...]
    bin_size_s: float
    calibrated: bool
    calibrated_at: datetime | None
    calibration: Report | None
    drift: Drift
    latency_ms: float | None
    idle_s: float
    recent: RecentBins | msgspec.UnsetType = msgspec.UNSET


class SessionList(Struct):
    sessions: list[SessionView]


def _view(name: str, session: Session, recent: int = 0) -> SessionView:
    layout, fit = session.calibration.layout, session.fit
    view = SessionView(
        session_id=name,
        next=session.next,
        units=session.calibration.width,
        muscles=layout.muscles,
        bin_size_s=layout.bin_size_s,
        calibrated=fit is not None,
        calibrated_at=datetime.fromtimestamp(fit.made_at, UTC) if fit else None,
        calibration=fit.report if fit else None,
        drift=session.monitor.drift,
        latency_ms=None if session.latency_s is None else round(session.latency_s * 1000, 3),
        idle_s=round(time.monotonic() - session.used_at, 1),
    )
    if recent:
        spikes, emg = session.recent.last(recent)
        view.recent = RecentBins(session.next - len(spikes), write_rows(spikes), write_rows(emg))
    return view


@router.get("", openapi_extra=documented(SessionList))
async def list_sessions(request: Request) -> Response:
    """The sessions in this replica's memory."""
    views = []
    for name, session in list(service_of(request).decoding.sessions.items()):
        views.append(msgspec.Raw(msgspec.json.encode(_view(name, session))))
        await asyncio.sleep(0)  # a long list must not hold up live bins
    return json_response({"sessions": views})


@router.get("/{session_id}", openapi_extra=documented(SessionView))
async def show_session(
    request: Request, session_id: Name, recent: Annotated[int, Query(ge=0)] = 0
) -> Response:
    """One session. `recent` adds up to the last 128 bins. Looking changes nothing."""
    session = await service_of(request).decoding.require(session_id)
    return json_response(_view(session_id, session, min(recent, limits.RECENT_BINS)))


@router.post("/{session_id}/reset", openapi_extra=documented(SessionView))
async def reset_session(request: Request, session_id: Name) -> Response:
    """Clear the decoder's state and the bin count, and keep the calibration."""
    return json_response(_view(session_id, await service_of(request).decoding.reset(session_id)))


@router.delete("/{session_id}", openapi_extra=documented(dict[str, str]))
async def delete_session(request: Request, session_id: Name) -> Response:
    """Forget the session, and its calibration for the model now served."""
    await service_of(request).decoding.delete(session_id)
    return json_response({"deleted": session_id})


@router.get(
    "/{session_id}/calibration",
    response_class=Response,
    responses={200: {"content": FILE}},
    openapi_extra=documented(None),
)
async def export_calibration(request: Request, session_id: Name) -> Response:
    """The stored calibration as a file, which holds fitted weights and no recorded bins."""
    service = service_of(request)
    fit = await service.decoding.stored(session_id)
    if fit is None:
        raise NotFoundError("This session has no calibration for the model now served.", "no_calibration")
    headers = {"content-disposition": f'attachment; filename="{session_id}.calibration"'}
    return Response(dump_calibration(service.runner.decoder, *fit), 200, headers, "application/octet-stream")


@router.put(
    "/{session_id}/calibration", openapi_extra=documented(SessionView) | {"requestBody": {"content": FILE}}
)
async def import_calibration(request: Request, session_id: Name) -> Response:
    """Replace the session's calibration with an exported one, made for the same weights. It keeps its age."""
    service, body = service_of(request), await read_body(request)
    await service.decoding.recalibrate(
        session_id, lambda _: (Fit(*load_calibration(service.runner.decoder, body)), True)
    )
    return json_response(_view(session_id, await service.decoding.require(session_id)))
