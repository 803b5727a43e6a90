"""The simulated day and the simulated study that the console offers to try."""

import io
import secrets
from dataclasses import dataclass

import numpy as np
import pandas as pd
from fastapi import APIRouter, Request, Response

from app.decoding import bulk
from app.decoding.sessions import sessions_of
from app.decoding.simulated import calibration_bins, layout_for, simulated_day
from app.http.responses import json_response
from cortexserve.atlas import to_matrices
from cortexserve.simulate.cohorts import simulate_cohort
from models.emg.decoder import Layout

router = APIRouter(prefix="/simulation", tags=["console"])

LIVE_BINS = 6000


@dataclass
class Bins:
    spikes: list[list[int]]
    emg: list[list[float]]


@dataclass
class SimulatedDay:
    """`stream` follows `calibration` in time. `session_id` is random, so that it is no one else's."""

    session_id: str
    muscles: tuple[str, ...]
    bin_size_s: float
    calibration: Bins
    stream: Bins


@dataclass
class SimulatedStudy:
    """The text of each file, by its name: a matrix for each scan, and a table of who they are."""

    files: dict[str, str]


@router.get("", response_model=SimulatedDay)
async def simulate_day(request: Request, decoder: str | None = None) -> Response:
    """Simulated spikes and EMG that fit a decoder, to send to `/calibrate` and `/decode`."""
    sessions = sessions_of(request)
    runner = sessions.runner(decoder)
    first = calibration_bins(runner.decoder, runner.describe()["real_time"])
    return await sessions.workers.run(bulk.call, _day, layout_for(runner.decoder), first)


@router.get("/study", response_model=SimulatedStudy)
async def simulate_study(request: Request) -> Response:
    """The files of a simulated study, in the atlas served, to send to `/abide/report`."""
    parcels = request.app.state.service.connectomes.description["parcels"]
    return await sessions_of(request).workers.run(bulk.call, _study, parcels)


def _day(layout: Layout, first: int) -> Response:
    day = simulated_day(layout, first + LIVE_BINS)
    calibration, live = (
        Bins(part.spikes.tolist(), part.emg.astype(float).round(3).tolist())
        for part in (day[:first], day[first:])
    )
    name = f"simulated-{secrets.token_hex(5)}"
    return json_response(SimulatedDay(name, layout.muscles, layout.bin_size_s, calibration, live))


def _study(parcels: int) -> Response:
    # Few enough for a report in seconds, with an effect that so few can show.
    cohort = simulate_cohort(subjects=60, sites=2, effect=0.09, parcels=parcels)
    people = [f"sub-simulated{number + 1:02d}" for number in range(len(cohort))]
    table = {
        "participant_id": people,
        "group": np.where(cohort.labels == 1, "patient", "control"),
        "site": cohort.sites,
        "mean_fd": cohort.mean_fd.round(3),
        **{name: cohort.phenotype[name] for name in ("age", "sex")},
    }
    files = {"participants.tsv": pd.DataFrame(table).to_csv(sep="\t", index=False)}
    for person, vector in zip(people, cohort.vectors, strict=True):
        text = io.StringIO()
        np.savetxt(text, to_matrices(np.tanh(vector), diagonal=1), "%.4f", ",")
        files[f"{person}.csv"] = text.getvalue()
    return json_response(SimulatedStudy(files))
