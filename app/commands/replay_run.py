"""Playing a recording to the service as a rig would, and scoring what comes back."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from cortexserve.client import CalibrationReport, Client, Session
from cortexserve.commandline import progress
from cortexserve.errors import ConflictError, CortexServeError, NotFoundError
from cortexserve.recording import Recording
from models.emg.scores import r2, r2_per_muscle


@contextmanager
def temporary_session(client: Client, name: str | None, decoder: str) -> Iterator[Session]:
    """One that no rig uses, since a replay replaces its calibration and then deletes it."""
    session = client.session(name or f"replay-{secrets.token_hex(8)}", decoder=decoder)
    with suppress(NotFoundError):
        session.info()
        raise ConflictError(
            f"The session {session.id} exists, and a replay would delete it. Choose another name."
        )
    try:
        yield session
    finally:
        with suppress(CortexServeError):
            session.delete()


def calibrate(session: Session, start: Recording, labels: bool) -> CalibrationReport:
    with progress("Calibrating", None):
        parts = start.stretches() or [start]
        return session.calibrate(
            [part.spikes for part in parts],
            [part.emg for part in parts] if labels else None,
            mask=[part.mask for part in parts] if labels else None,
            bin_size_s=start.bin_size_s,
            muscles=start.muscles if labels else None,
            unit_ids=start.unit_ids,
        )


def stream(
    session: Session, rest: Recording, first_bin: int, real_time: bool, feedback: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The predictions and their summary. `rest` has the session's muscles, and begins at `first_bin`."""
    emg = np.empty(rest.emg.shape, np.float32)
    # A latency runs from a bin's sending, and a delay from when it was due.
    latencies_ms, delays_s = np.empty((2, len(rest)))
    done, drift, heard = 0, None, None
    second = max(1, round(1 / rest.bin_size_s))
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
                latencies_ms[done], delays_s[done] = (answered - sent) * 1000, answered - due
                if drift is None and session.drift.recalibrate:
                    drift = f"from {(first_bin + done) * rest.bin_size_s:.0f} s: {session.drift.reason}"
                done += 1
                advance(1)
                if feedback and done % second == 0:
                    last = rest[done - second : done]
                    heard = session.feedback(np.where(last.mask[:, None], last.emg, np.nan), learn=True)
        except KeyboardInterrupt:
            if not done:
                raise
    streamed = rest[:done]
    predictions = {
        "predicted": emg[:done],
        "recorded": streamed.emg,
        "mask": streamed.mask,
        "muscles": rest.muscles,
        "bin": first_bin + np.arange(done),
        "bin_size_s": rest.bin_size_s,
        "latency_ms": latencies_ms[:done],
    }
    truth, estimate = streamed.emg[streamed.mask], emg[:done][streamed.mask]
    quantiles = np.quantile(latencies_ms[:done], [0.5, 0.99, 1]).round(4).tolist()
    return predictions, {
        "bin_size_s": rest.bin_size_s,
        "first_bin": first_bin,
        "bins": done,
        "scored_bins": int(np.isfinite(truth).any(axis=1).sum()),
        "r2": r2(truth, estimate),
        "r2_per_muscle": dict(zip(rest.muscles, r2_per_muscle(truth, estimate), strict=True)),
        "latency_ms": dict(zip(("median", "p99", "max"), quantiles, strict=True)),
        "late_bins": int((delays_s[:done] > rest.bin_size_s).sum()),
        "drift": drift,
        "feedback": asdict(heard) if heard else None,
        "recoveries": session.recoveries,
        "interrupted": done < len(rest),
    }
