"""`/sessions`: looking at sessions, resetting and deleting them, and moving calibrations."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from app.decoding import bulk
from app.decoding.queries import SessionId
from app.decoding.sessions import sessions_of
from app.decoding.watching import watch_of
from app.http.openapi import BINARY
from app.http.requests import read_body
from app.http.responses import json_response
from cortexserve.errors import NotFoundError
from cortexserve.wire.decoding import History, HistoryEntry, SessionList, SessionView
from models.emg.calibration.files import dump_calibration

router = APIRouter(prefix="/sessions", tags=["sessions"])

FILE = {"content": {"application/octet-stream": BINARY}}


@router.get("", response_model=SessionList)
async def list_sessions(request: Request, refused: bool = False) -> Response:
    """The sessions in this replica's memory, and those with a stored calibration. `refused` adds the ids
    whose bins were lately refused although they have neither."""
    return json_response(SessionList(await watch_of(request).views(refused)))


@router.get("/{session_id}")
async def show_session(
    request: Request, session_id: SessionId, recent: Annotated[int, Query(ge=0)] = 0
) -> SessionView:
    """One session. `recent` adds up to the last 128 bins. Looking changes nothing."""
    return watch_of(request).view(await sessions_of(request).require(session_id), recent)


@router.post("/{session_id}/reset")
async def reset_session(request: Request, session_id: SessionId) -> SessionView:
    """Clear the decoder's state and the bin count, and keep the calibration."""
    return watch_of(request).view(await sessions_of(request).reset(session_id))


@router.get("/{session_id}/calibration", response_class=Response, responses={200: FILE})
async def export_calibration(request: Request, session_id: SessionId) -> Response:
    """The stored calibration as a file, which holds fitted weights and no recorded bins."""
    sessions = sessions_of(request)
    fit = await sessions.calibrations.get(session_id)
    if fit is None:
        raise NotFoundError("This session has no calibration for the decoders now served.", "no_calibration")
    content = dump_calibration(sessions.runner(fit.report.decoder).decoder, fit)
    headers = {"content-disposition": f'attachment; filename="{session_id}.calibration"'}
    return Response(content, 200, headers, "application/octet-stream")


@router.put("/{session_id}/calibration", openapi_extra={"requestBody": FILE})
async def import_calibration(
    request: Request, session_id: SessionId, decoder: str | None = None
) -> SessionView:
    """Replace the session's calibration with an exported one, which keeps its age. Unless `decoder` is
    given, the session moves to whichever has the weights that it was made for."""
    sessions = sessions_of(request)
    job = partial(bulk.read_calibration, await read_body(request), [] if decoder else list(sessions.runners))
    await sessions.recalibrate(session_id, decoder, partial(sessions.workers.run, job))
    return watch_of(request).view(await sessions.require(session_id))


@router.get("/{session_id}/calibrations")
async def list_calibrations(request: Request, session_id: SessionId) -> History:
    """The last ten, newest first. The first is in force, and a run of learning is one of them."""
    sessions = sessions_of(request)
    if (fit := await sessions.calibrations.get(session_id)) is None:
        await sessions.require(session_id)
        return History([])
    contents = await sessions.calibrations.earlier(session_id, fit)
    earlier = await sessions.workers.run(bulk.read_history, fit.report.decoder, contents) if contents else []
    return History([fit.entry(), *earlier])


@router.post("/{session_id}/undo")
async def undo_calibration(request: Request, session_id: SessionId) -> HistoryEntry:
    """Go back to the calibration before the one in force, which is forgotten."""
    return (await sessions_of(request).undo(session_id)).entry()


@router.delete("/{session_id}")
async def delete_session(request: Request, session_id: SessionId) -> dict[str, str]:
    """Forget the session, and its calibrations for the decoders now served."""
    watch_of(request).forget(session_id)
    await sessions_of(request).delete(session_id)
    return {"deleted": session_id}
