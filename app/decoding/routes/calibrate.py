"""`POST /calibrate`."""

from functools import partial
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Query, Request
from pydantic import Field, PlainValidator

from app.decoding import bulk
from app.decoding.queries import CalibrateQuery
from app.decoding.routes.decode import Counts
from app.decoding.sessions import sessions_of
from app.decoding.simulated import layout_for, simulated_day
from app.http.openapi import takes
from app.http.requests import Body, as_table, parse_json, read_body, unless_gone
from cortexserve.errors import InputError, LimitError
from cortexserve.wire import limits
from cortexserve.wire.decoding import CalibrationReport, CalibrationRequest, Mode, Window
from models.emg.calibration.files import Fit
from models.emg.decoder import Decoder
from models.emg.record import keep_calibration

router = APIRouter(tags=["decoding"])

MOST_SIMULATED = 10_000

Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_LENGTH)]
Emg = Annotated[
    np.ndarray,
    PlainValidator(partial(as_table, name="emg", nullable=True), list[list[float | None] | None]),
]
Flag = Annotated[bool, Field(strict=False)]


class WindowBody(Body):
    """Consecutive bins, run from a fresh state. `mask` is true for bins to fit on; null EMG is missing."""

    spikes: Counts
    emg: Emg | None = None
    mask: list[Flag] | None = Field(None, fail_fast=True)


class CalibrateBody(Body):
    """Give `windows` or, to try the service, the number of `simulated` bins that it should make up."""

    windows: list[WindowBody] = Field([], fail_fast=True)
    simulated: int | None = Field(None, ge=1, le=MOST_SIMULATED)
    muscles: list[Name] | None = Field(None, fail_fast=True)
    unit_ids: list[Name | int] | None = Field(None, fail_fast=True)
    bin_size_s: float | None = None
    force: bool = False
    mode: Mode = "auto"
    dry_run: bool = False


@router.post("/calibrate", openapi_extra=takes(CalibrateBody))
async def calibrate(request: Request, query: Annotated[CalibrateQuery, Query()]) -> CalibrationReport:
    """Weigh today's spikes, and EMG if given, against the calibration in force. A change is stored first.

    A rig sends `{"windows": [{"spikes": [[0, 2, 1], …], "emg": [[0.1, 0.4], …]}], "bin_size_s": 0.02}`,
    with a row for each bin. The example has the service simulate its bins instead.
    """
    sessions = sessions_of(request)
    job = partial(bulk.propose, partial(_parse, await read_body(request), query), bool(sessions.records))
    bins = None

    async def make(decoder: str, current: Fit | None) -> Fit:
        nonlocal bins
        fit, bins = await unless_gone(request, sessions.workers.run(job, decoder, current))
        return fit

    fit = await sessions.recalibrate(query.session_id, query.decoder, make)
    if sessions.records and bins:
        keep_calibration(
            sessions.records, query.session_id, sessions.runner(fit.report.decoder).decoder, bins, fit
        )
    return fit.report


def _parse(content: bytes, query: CalibrateQuery, decoder: Decoder) -> CalibrationRequest:
    body = parse_json(content, CalibrateBody)
    if bool(body.windows) == bool(body.simulated):
        raise InputError("Give one or more windows, or else simulated.")
    if body.simulated:
        day = simulated_day(layout_for(decoder), body.simulated)
        body.windows = [WindowBody.model_construct(spikes=day.spikes, emg=day.emg)]
        body.muscles, body.bin_size_s = list(day.muscles), day.bin_size_s
    bins = sum(len(window.spikes) for window in body.windows)
    if bins > limits.CALIBRATION_BINS or len(body.windows) > limits.CALIBRATION_WINDOWS:
        raise LimitError(
            f"A calibration holds at most {limits.CALIBRATION_BINS:,} bins in {limits.CALIBRATION_WINDOWS:,} "
            "windows: send a shorter one."
        )
    windows = [
        Window(window.spikes, window.emg, None if window.mask is None else np.array(window.mask, bool))
        for window in body.windows
    ]
    unit_ids = None if body.unit_ids is None else [str(unit) for unit in body.unit_ids]
    if "auto" != query.mode != body.mode != "auto":
        raise InputError("The query and the body give different values of mode: give one.")
    mode = body.mode if query.mode == "auto" else query.mode
    options = query.force or body.force, mode, query.dry_run or body.dry_run
    return CalibrationRequest(windows, body.muscles, unit_ids, body.bin_size_s, *options)
