"""The console: its static files, and the simulated day behind its "Try it" button."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse

from app.decoding import bulk
from app.decoding.sessions import sessions_of
from app.http.responses import json_response
from cortexserve.simulate.recordings import M1_MUSCLES, simulate_recording
from models.emg.calibration.fitting import MIN_BINS
from models.emg.decoder import Layout

router = APIRouter(tags=["console"])

FOLDER = Path(__file__).parent
# Not left to `mimetypes`, which on Windows may call a module plain text.
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# These need no key, so a request picks from this list and never names a path on disk.
FILES = {file.relative_to(FOLDER).as_posix(): file for file in FOLDER.rglob("*") if file.suffix in TYPES}

POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; "
    # The cohort report's frame inherits this policy, and holds its own styles and pictures.
    "style-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-src blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
HEADERS = {
    "content-security-policy": POLICY,
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

# For a decoder that takes its layout from each calibration.
OWN_LAYOUT = Layout(64, M1_MUSCLES[:8], 0.02)
CALIBRATION_BINS, STREAM_BINS = 2500, 6000


@dataclass
class Bins:
    spikes: list[list[int]]
    emg: list[list[float]]


@dataclass
class Simulation:
    """`stream` follows `calibration` in time. `session_id` is random, so that it is no one else's."""

    session_id: str
    muscles: tuple[str, ...]
    bin_size_s: float
    calibration: Bins
    stream: Bins


@router.get("/", include_in_schema=False)
async def page() -> Response:
    return await static_file("index.html")


@router.get("/console/{name:path}", include_in_schema=False)
async def static_file(name: str) -> Response:
    if name not in FILES:
        raise HTTPException(404)
    return FileResponse(FILES[name], headers=HEADERS, media_type=TYPES[FILES[name].suffix])


@router.get("/simulation", response_model=Simulation)
async def simulation(request: Request, decoder: str | None = None) -> Response:
    """Simulated spikes and EMG that fit a decoder, to send to `/calibrate` and `/decode`."""
    sessions = sessions_of(request)
    runner = sessions.runner(decoder)
    pooled = runner.decoder.uncalibrated
    # A decoder that is slower than its bins would take minutes over a longer calibration.
    bins = MIN_BINS if pooled and not runner.describe()["real_time"] else CALIBRATION_BINS
    return await sessions.workers.run(bulk.call, _simulate, pooled.layout if pooled else OWN_LAYOUT, bins)


def _simulate(layout: Layout, calibration_bins: int) -> Response:
    day = simulate_recording(
        seconds=(calibration_bins + STREAM_BINS) * layout.bin_size_s,
        units=layout.units,
        muscles=len(layout.muscles),
        bin_size_s=layout.bin_size_s,
    )
    calibration, stream = (
        Bins(day.spikes[part].tolist(), day.emg[part].astype(float).round(3).tolist())
        for part in (slice(calibration_bins), slice(calibration_bins, None))
    )
    name = f"simulated-{secrets.token_hex(5)}"
    return json_response(Simulation(name, layout.muscles, layout.bin_size_s, calibration, stream))
