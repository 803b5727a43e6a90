"""One rig's session: its calibration, and how far its bins have got.

A notebook, the service, the evaluator and FALCON all calibrate and decode through it.
"""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cortexserve.counts import as_counts
from cortexserve.errors import ConflictError, InputError, NotFoundError
from cortexserve.session import BaseSession
from cortexserve.wire import limits
from cortexserve.wire.decoding import CalibrationReport, CalibrationRequest, Drift, SessionView, Status
from models.emg.calibration.files import Fit, dump_calibration, load_calibration
from models.emg.calibration.fitting import calibrate
from models.emg.decoder import Calibration, Decoder
from models.emg.decoding import Step, decode_batch, slices
from models.emg.drift import DriftMonitor


@dataclass(slots=True)
class State:
    """What decoding changes. It holds no decoder, so it is small enough to send to another process."""

    calibration: Calibration
    hidden: np.ndarray
    monitor: DriftMonitor


class Session(BaseSession):
    """Calibrates and decodes in this process, with the methods of the client's session.

    `reuse` lets it begin on a calibration over 12 hours old. `fit` is its own calibration, if it has one,
    and `next` the number of its next bin. Use it from one thread at a time.
    """

    def __init__(self, decoder: Decoder, fit: Fit | None = None, *, reuse: bool = False) -> None:
        self.decoder, self.reuse, self.next = decoder, reuse, 0
        self._state: State | None = None
        self.adopt(fit)

    @property
    def state(self) -> State:
        if self._state is None:
            raise ConflictError(
                f"{self.decoder.name} decodes only after a calibration: calibrate first.", "not_calibrated"
            )
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        self._state = state

    @property
    def drift(self) -> Drift:
        return self._state.monitor.drift if self._state else Drift()

    def step(self, spikes: ArrayLike) -> np.ndarray:
        counts = as_counts(spikes)
        if len(counts) > 1:
            return self.decode(counts)
        self.check(counts)
        state = self.state
        emg = self.take(counts, *decode_batch(self.decoder, [state.calibration], [state.hidden], [counts]))
        return emg if np.ndim(spikes) == 2 else emg[0]

    def decode(self, spikes: ArrayLike, progress: Callable[[int], object] | None = None) -> np.ndarray:
        counts, parts = as_counts(spikes), []
        # On a copy, so that a failure or Ctrl-C part of the way leaves the session as it was.
        trial = copy.copy(self)
        trial.state = replace(self.state, monitor=self.state.monitor.copy())
        for bins in slices(len(counts), self.decoder.slice_bins):
            parts += step_together([trial], [counts[bins]])
            if progress:
                progress(len(parts[-1]))
        self.state, self.next = trial.state, trial.next
        return np.concatenate(parts)

    def check(self, counts: np.ndarray) -> None:
        """Refuse counts (bins, units) that may not come next."""
        if counts.shape[1] != (width := self.state.calibration.width):
            raise InputError(
                f"Each bin must hold {width} counts, one per unit, but these hold {counts.shape[1]}.",
                "wrong_width",
            )
        if self.next == 0 and not self.reuse:
            self.check_age()

    def check_age(self) -> None:
        if self.fit and time.time() - self.fit.made_at > limits.STALE_AFTER_S:
            raise ConflictError(
                "This session's calibration is over 12 hours old, and an old one can be worse than none. "
                "Calibrate again, or pass",
                "calibration_stale",
                option="reuse",
            )

    def take(self, counts: np.ndarray, step: Step) -> np.ndarray:
        """Move on past counts that `decode_batch` has taken through the decoder, and give their EMG."""
        state = self.state
        state.monitor.observe(counts)
        state.hidden = step.hidden
        self.next += len(counts)
        return step.emg

    def propose(self, request: CalibrationRequest) -> Fit:
        """Fit a calibration, and change nothing. Its report's `applied` says whether to adopt it."""
        calibration, report = calibrate(
            self.decoder,
            request.windows,
            muscles=request.muscles,
            unit_ids=request.unit_ids,
            bin_size_s=request.bin_size_s,
            previous=self.fit.calibration if self.fit else None,
        )
        applied = request.force or report.r2_after is None or report.r2_after > 0
        return Fit(calibration, replace(report, applied=applied, decoder=self.decoder.name), time.time())

    def adopt(self, fit: Fit | None) -> None:
        """Go on under this calibration, or with None the checkpoint's own, from a fresh state."""
        self.fit, self._state = fit, None
        if calibration := fit.calibration if fit else self.decoder.uncalibrated:
            monitor = DriftMonitor(calibration, calibrated=fit is not None)
            self._state = State(calibration, self.decoder.start(calibration.layout), monitor)

    def reset(self) -> None:
        self.adopt(self.fit)
        self.next = 0

    def delete(self) -> None:
        self.fit = None
        self.reset()

    def status(self) -> Status:
        if self._state is None:
            return Status(self.decoder.name)
        width, layout = self._state.calibration.width, self._state.calibration.layout
        return Status(self.decoder.name, width, layout.muscles, layout.bin_size_s, bool(self.fit), self.drift)

    def view(self) -> SessionView:
        return SessionView(
            **vars(self.status()),
            next=self.next,
            calibrated_at=datetime.fromtimestamp(self.fit.made_at, UTC) if self.fit else None,
            calibration=self.fit.report if self.fit else None,
        )

    def info(self) -> dict[str, Any]:
        import msgspec

        return msgspec.json.decode(msgspec.json.encode(self.view()))

    def _calibrate(self, request: CalibrationRequest) -> CalibrationReport:
        fit = self.propose(request)
        if fit.report.applied:
            self.adopt(fit)
        return fit.report

    def _skip(self, bins: int) -> None:
        # Before the first bin there is nothing to leave a gap in, and bin 0 is where the age is checked.
        self.next += bins if self.next else 0

    def _export(self) -> bytes:
        if self.fit is None:
            raise NotFoundError("This session has no calibration.", "no_calibration")
        return dump_calibration(self.decoder, self.fit)

    def _import(self, content: bytes) -> None:
        self.adopt(load_calibration(self.decoder, content).on(self.decoder.name))


def step_together(sessions: Sequence[Session], spikes: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Take sessions of one decoder and layout through equally many bins of uint8 counts, as one batch."""
    for session, counts in zip(sessions, spikes, strict=True):
        session.check(counts)
    states = [session.state for session in sessions]
    calibrations, hidden = [state.calibration for state in states], [state.hidden for state in states]
    steps = decode_batch(sessions[0].decoder, calibrations, hidden, spikes)
    return list(map(Session.take, sessions, spikes, steps))
