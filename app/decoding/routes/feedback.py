"""`POST /feedback`."""

from typing import Annotated, TypeVar

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from app.decoding import bulk
from app.decoding.learning import take_feedback
from app.decoding.queries import BinNumber, FeedbackQuery
from app.decoding.routes.calibrate import Emg, Name
from app.decoding.routes.decode import SMALL_JSON_BYTES
from app.decoding.sessions import Sessions, sessions_of
from app.http.openapi import takes
from app.http.requests import Body, parse_json, read_body
from app.http.responses import json_response
from cortexserve.wire.decoding import FeedbackReport

router = APIRouter(tags=["decoding"])


class FeedbackBody(Body):
    """`emg` is bins × muscles, in the output's order unless `muscles` names them; null is missing."""

    start: BinNumber
    emg: Emg
    muscles: list[Name] | None = Field(None, fail_fast=True)


Parsed = TypeVar("Parsed", bound=FeedbackBody)


@router.post("/feedback", response_model=FeedbackReport, openapi_extra=takes(FeedbackBody))
async def feedback(request: Request, query: Annotated[FeedbackQuery, Query()]) -> Response:
    """Give the true EMG of bins that were decoded in the last 10 s, for a running score or to learn from."""
    sessions = sessions_of(request)
    body = await parse_feedback(sessions, await read_body(request), FeedbackBody)
    report = await take_feedback(sessions, query.session_id, body.start, body.emg, body.muscles, query.learn)
    return json_response(report)


async def parse_feedback(sessions: Sessions, content: bytes, model: type[Parsed]) -> Parsed:
    # EMG takes far more bytes to a number than counts do, so as many bytes take less time.
    if len(content) <= 8 * SMALL_JSON_BYTES:
        return parse_json(content, model)
    return await sessions.workers.run(bulk.call, parse_json, content, model)
