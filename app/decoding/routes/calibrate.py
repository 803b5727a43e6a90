"""`POST /calibrate`."""

import time
from functools import partial
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Raw, Struct

from app.decoding.live import Fit
from app.decoding.routes.decode import ROW
from app.decoding.routes.queries import SessionQuery, read_query
from app.http.bodies import json_response, read_body, read_json, read_rows
from app.http.openapi import documented
from app.service import Service, service_of
from cortexserve.errors import LimitError
from cortexserve.simulate.recordings import simulate_recording
from cortexserve.wire import limits
from models.emg.calibration import fitting as calibration
from models.emg.decoder import Decoder

router = APIRouter(tags=["decoding"])

Name = Annotated[str, Meta(min_length=1, max_length=limits.NAME_LENGTH)]
EMG_ROW = {"type": ["array", "null"], "items": {"type": ["number", "null"]}}


class CalibrateQuery(SessionQuery, frozen=True):
    force: Annotated[bool, Meta(description="Apply it even if r2_after is not above zero")] = False


class Window(Struct, forbid_unknown_fields=True):
    """Consecutive bins, run from a fresh state. `mask` is true for bins to fit on; null EMG is missing."""

    spikes: Annotated[list[Raw], Meta(extra_json_schema={"items": ROW})]
    emg: Annotated[list[Raw], Meta(extra_json_schema={"items": EMG_ROW})] | None = None
    mask: list[bool | Annotated[int, Meta(ge=0, le=1)]] | None = None


class CalibrateRequest(Struct, forbid_unknown_fields=True):
    windows: Annotated[list[Window], Meta(min_length=1)]
    muscles: list[Name] | None = None
    unit_ids: list[Name | int] | None = None
    bin_size_s: float | None = None
    force: bool = False


class CalibrateAnswer(Struct):
    """`r2_after` is cross-validated, and `r2_per_muscle` follows `muscles`. `silent_units` are the columns
    that never fired; `absent_units` are the decoder's units that `unit_ids` left out."""

    applied: bool
    bins: int
    r2_before: float | None
    r2_after: float | None
    r2_per_muscle: list[float | None] | None
    muscles: tuple[str, ...]
    silent_units: list[int]
    absent_units: list[str]


@router.post("/calibrate", openapi_extra=documented(CalibrateAnswer, CalibrateRequest, CalibrateQuery))
async def calibrate(request: Request) -> Response:
    """Fit the session to today's spikes, and to its EMG if given. It is stored before it is acknowledged."""
    service, query = service_of(request), read_query(request, CalibrateQuery)
    make = partial(_fit, service.runner.shared, await read_body(request), query.force)
    fit, applied = await service.decoding.recalibrate(query.session_id, make)
    return json_response(CalibrateAnswer(applied, **vars(fit.report)))


def _fit(decoder: Decoder, body: bytes, force: bool, previous: Fit | None) -> tuple[Fit, bool]:
    request = read_json(body, CalibrateRequest)
    bins = sum(len(window.spikes) for window in request.windows)
    if bins > limits.CALIBRATION_BINS or len(request.windows) > limits.CALIBRATION_WINDOWS:
        raise LimitError(
            f"A calibration holds at most {limits.CALIBRATION_BINS:,} bins in {limits.CALIBRATION_WINDOWS:,} "
            "windows: send a shorter one."
        )
    windows = [
        calibration.Window(
            read_rows(window.spikes, "spikes"),
            None if window.emg is None else read_rows(window.emg, "emg", nullable=True),
            None if window.mask is None else np.array(window.mask, bool),
        )
        for window in request.windows
    ]
    fitted, report = calibration.calibrate(
        decoder,
        windows,
        muscles=request.muscles,
        unit_ids=None if request.unit_ids is None else [str(unit) for unit in request.unit_ids],
        bin_size_s=request.bin_size_s,
        previous=previous.calibration if previous else None,
    )
    return Fit(
        fitted, report, time.time()
    ), force or request.force or report.r2_after is None or report.r2_after > 0


def examples(service: Service) -> dict[str, Any]:
    """Simulated bodies for `/calibrate` and `/decode`, with EMG only for a decoder that needs it."""
    pooled = service.runner.decoder.uncalibrated
    units = pooled.width if pooled else 24
    day = simulate_recording(seconds=20.05, units=units, muscles=2, bin_size_s=0.05)
    window: dict[str, Any] = {"spikes": day.spikes[: calibration.MIN_BINS].tolist()}
    body: dict[str, Any] = {"windows": [window]}
    if not pooled:
        window["emg"] = day.emg[: calibration.MIN_BINS].astype(float).round(2).tolist()
        body |= {"muscles": day.muscles, "bin_size_s": day.bin_size_s}
    return {"/calibrate": body, "/decode": {"spikes": day.spikes[-1:].tolist()}}
