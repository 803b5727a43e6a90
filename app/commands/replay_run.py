"""Playing a recording to the service as a rig would."""

import secrets
import time
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from cortexserve.client import CalibrationReport, Client, FeedbackReport, Session
from cortexserve.commandline import progress
from cortexserve.errors import ConflictError, CortexServeError, NotFoundError
from cortexserve.recording import Recording, match_names


@dataclass(frozen=True)
class Run:
    """`streamed` begins at bin `first_bin` of the file. `emg` is the prediction for it, with the columns of
    `calibration.muscles`. `delays_s` run from when each bin was due, and `latencies_s` from its sending."""

    calibration: CalibrationReport
    first_bin: int
    streamed: Recording
    emg: np.ndarray
    latencies_s: np.ndarray
    delays_s: np.ndarray
    drift: str | None
    recoveries: int
    interrupted: bool
    feedback: FeedbackReport | None = None


def new_session(client: Client, name: str | None, decoder: str) -> Session:
    """One that no rig uses, since a replay replaces its calibration and then deletes it."""
    session = client.session(name or f"replay-{secrets.token_hex(8)}", decoder=decoder)
    with suppress(NotFoundError):
        session.info()
        raise ConflictError(
            f"The session {session.id} exists, and a replay would delete it. Choose another name."
        )
    return session


def run_replay(
    session: Session, start: Recording, rest: Recording, labels: bool, real_time: bool, feedback: bool
) -> Run:
    """Calibrate on `start` and stream `rest`. The session is deleted afterwards."""
    try:
        with progress("Calibrating", None):
            parts = start.stretches() or [start]
            report = session.calibrate(
                [part.spikes for part in parts],
                [part.emg for part in parts] if labels else None,
                mask=[part.mask for part in parts] if labels else None,
                bin_size_s=start.bin_size_s,
                muscles=start.muscles if labels else None,
                unit_ids=start.unit_ids,
            )
        return _stream(session, report, len(start), rest, real_time, feedback)
    finally:
        with suppress(CortexServeError):
            session.delete()


def _stream(
    session: Session, report: CalibrationReport, first: int, rest: Recording, real_time: bool, feedback: bool
) -> Run:
    emg = np.empty((len(rest), len(report.muscles)), np.float32)
    latencies, delays = np.empty((2, len(rest)))
    done, drift, heard = 0, None, None
    second, truth = max(1, round(1 / rest.bin_size_s)), _labels(rest, report.muscles) if feedback else None
    with progress("Streaming", len(rest)) as advance:
        began = time.perf_counter()
        try:
            for counts in rest.spikes:
                due = began + done * rest.bin_size_s if real_time else time.perf_counter()
                if (wait := due - time.perf_counter()) > 0:
                    time.sleep(wait)
                sent = time.perf_counter()
                emg[done] = session.step(counts)
                answered = time.perf_counter()
                latencies[done], delays[done] = answered - sent, answered - due
                if drift is None and session.drift.recalibrate:
                    drift = f"from {(first + done) * rest.bin_size_s:.0f} s: {session.drift.reason}"
                done += 1
                advance(1)
                if truth is not None and done % second == 0:
                    heard = session.feedback(truth[done - second : done], learn=True)
        except KeyboardInterrupt:
            if not done:
                raise
    results = emg[:done], latencies[:done], delays[:done]
    return Run(report, first, rest[:done], *results, drift, session.recoveries, done < len(rest), heard)


def _labels(day: Recording, muscles: tuple[str, ...]) -> np.ndarray:
    columns = match_names(day.muscles, muscles)
    return np.where(day.mask[:, None] & (columns >= 0), day.emg[:, columns], np.nan)
