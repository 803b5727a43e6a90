"""One rig's session: its calibration, and how far its bins have got.

A notebook, the service, the evaluator and FALCON all calibrate and decode through it.
"""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from cortexserve.counts import as_counts
from cortexserve.errors import ConflictError, InputError, NotFoundError, UnavailableError
from cortexserve.session import BaseSession
from cortexserve.wire import limits
from cortexserve.wire.decoding import (
    CalibrationReport,
    CalibrationRequest,
    Drift,
    FeedbackReport,
    HistoryEntry,
    RecentBins,
    SessionView,
    Status,
)
from models.emg.calibration.files import Fit, dump_calibration, load_calibration
from models.emg.calibration.learning import learn
from models.emg.calibration.matching import Rig
from models.emg.calibration.weighing import weigh
from models.emg.decoder import Decoder
from models.emg.decoding import Step, decode_alone, decode_batch, slices
from models.emg.feedback import Feedback
from models.emg.state import State

if TYPE_CHECKING:
    from models.emg.record import Tape

# With no server, lessons are learned here, beside the thread that decodes.
_LEARNER = ThreadPoolExecutor(1, "learning")


class Session(BaseSession):
    """Calibrates and decodes in this process, with the methods of the client's session.

    `reuse` lets it begin on a calibration over 12 hours old, and `uncalibrated` on none, with a checkpoint's
    own readout. `fit` is its own calibration, if it has one.
    With a folder as `record`, its streams and calibrations are kept there. Use it from one thread at a time.
    """

    def __init__(
        self,
        decoder: Decoder,
        fit: Fit | None = None,
        *,
        reuse: bool = False,
        uncalibrated: bool = False,
        record: "Path | str | Tape | None" = None,
    ) -> None:
        if isinstance(record, str | Path):
            from models.emg.record import Tape

            record = Tape.into(record)
        self.tape = record
        self.decoder, self.reuse, self.uncalibrated, self.next = decoder, reuse, uncalibrated, 0
        self.fit: Fit | None = None
        self.heard: Feedback | None = None
        self._state: State | None = None
        self._earlier: list[Fit] = []
        self._learning: Future[Fit] | None = None
        self._scored_from = 0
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
        emg = self.take(counts, decode_alone(self.decoder, state.calibration, state.hidden, counts))
        return emg if np.ndim(spikes) == 2 else emg[0]

    def decode(self, spikes: ArrayLike, progress: Callable[[int], object] | None = None) -> np.ndarray:
        counts, parts = as_counts(spikes), []
        # On a copy, so that a failure or Ctrl-C part of the way leaves the session as it was.
        trial = copy.copy(self)
        trial.state, trial.tape = self.state.copy(), None
        for bins in slices(len(counts), self.decoder.slice_bins):
            parts += step_together([trial], [counts[bins]])
            if progress:
                progress(len(parts[-1]))
        emg = np.concatenate(parts)
        if self.tape:
            self.tape.add(self.next, counts, emg, trial.state)
        self.state, self.next = trial.state, trial.next
        return emg

    def check(self, counts: np.ndarray) -> None:
        """Refuse counts (bins, units) that may not come next."""
        if counts.shape[1] != (width := self.state.calibration.width):
            raise InputError(
                f"Each bin must hold {width} counts, one per unit, but these hold {counts.shape[1]}.",
                "wrong_width",
            )
        if self.next == 0 or not (self.uncalibrated or self.fit):
            self.check_footing(self.reuse, self.uncalibrated)

    def check_footing(self, reuse: bool, uncalibrated: bool) -> None:
        """Refuse to decode with no calibration, or to begin on an old one, unless that is allowed."""
        if self.fit is None and not (self.state and uncalibrated):
            raise ConflictError(
                f"This session has no calibration, and {self.decoder.name} decodes poorly without one. Check "
                "the session's id, calibrate first, or pass",
                "not_calibrated",
                option="uncalibrated",
            )
        if self.fit and self.next == 0 and not reuse and self.fit.is_stale:
            raise ConflictError(
                "This session's calibration is over 12 hours old, and an old one can be worse than none. "
                "Calibrate again with EMG, or pass",
                "calibration_stale",
                option="reuse",
            )

    def take(self, counts: np.ndarray, step: Step) -> np.ndarray:
        """Move on past counts that have been taken through the decoder, and give their EMG."""
        emg = self.state.take(self.next, counts, step)
        if self.tape:
            self.tape.add(self.next, counts, emg, self.state)
        self.next += len(counts)
        return emg

    def propose(self, request: CalibrationRequest) -> Fit:
        """Weigh new bins, and change nothing. The report's `applied` says whether to adopt the result."""
        return weigh(self.decoder, request, self.fit)

    def adopt(self, fit: Fit | None) -> None:
        """Go on under this calibration, or with None the checkpoint's own. Every change of it comes here.

        One that only moves the readout fades in. Any other begins from a fresh state.
        """
        old, self.fit, self._learning = self.fit, fit, None
        calibration, state = fit.calibration if fit else self.decoder.uncalibrated, self._state
        if calibration is None:
            self._state = None
        elif state and fit and old and fit.shares_input_with(old):
            state.fade_to(calibration)
        else:
            self._state = State.fresh(self.decoder, calibration, fit is not None, state)
        if self.tape:
            self.tape.changed(self.decoder, fit, self._state, fades=self._state is state)
        if not (self._state and self._state.trail):
            self.heard = None
        if not (fit and old and fit.learned_bins > old.learned_bins):
            self._scored_from = self.next
            if self.heard:
                self.heard.begin_again(self.next)
                self.state.monitor.hear(False)

    def hear(self, start: int, emg: np.ndarray, muscles: list[str] | None, learn: bool) -> int:
        """Score feedback, and with `learn` gather it in `heard` for a lesson. Gives the bins that were
        new."""
        state = self.state
        if learn and self.fit is None:
            raise ConflictError("Learning goes on from a calibration: calibrate first.", "not_calibrated")
        if state.trail is None:
            raise ConflictError(
                "Feedback is for bins that have been decoded, and none has.",
                "not_decoded",
                expected=self.next,
            )
        calibration = state.calibration
        if muscles is not None or emg.shape[1] != len(calibration.layout.muscles):
            order = Rig(calibration.width, emg.shape[1], muscles).muscle_columns(calibration.layout)
            emg = np.where(order >= 0, emg[:, order], np.nan)
        self.heard = self.heard or Feedback(calibration, state.trail, self._scored_from)
        bins = self.heard.add(state.trail, start, emg, learn)
        if self.tape and bins:
            self.tape.hear(start, emg)
        if self.fit:
            state.monitor.hear(self.heard.has_fallen(calibration, self.fit.report.r2_after))
        return bins

    def feedback_report(self, bins: int = 0) -> FeedbackReport:
        assert self.heard
        return self.heard.report(bins, self.fit.learned_bins if self.fit else 0, self.drift)

    def calibrations(self) -> list[HistoryEntry]:
        return [fit.entry() for fit in filter(None, [self.fit, *reversed(self._earlier)])]

    def undo(self) -> HistoryEntry:
        if not self._earlier:
            raise ConflictError("This session has no earlier calibration to go back to.", "nothing_to_undo")
        self.adopt(fit := self._earlier.pop())
        return fit.entry()

    def reset(self) -> None:
        self._state, self.next = None, 0
        self.adopt(self.fit)

    def delete(self) -> None:
        self.fit, self._earlier = None, []
        self.reset()

    def close(self) -> None:
        """Wait until its record, if any, is written. Leaving Python does so too."""
        if self.tape and not self.tape.writer.flush():
            raise UnavailableError(
                self.tape.writer.problem() or "The record is not written yet.", "not_recorded"
            )

    def status(self) -> Status:
        if self._state is None:
            return Status(self.decoder.name)
        width, layout = self._state.calibration.width, self._state.calibration.layout
        return Status(self.decoder.name, width, layout.muscles, layout.bin_size_s, bool(self.fit), self.drift)

    def view(self, recent: int = 0) -> SessionView:
        """With up to its last `recent` bins."""
        entry, heard = self.fit and self.fit.entry(), self.feedback_report() if self.heard else None
        return SessionView(
            **vars(self.status()),
            next=self.next,
            stale=bool(self.fit and self.fit.is_stale),
            calibrated_at=entry.calibrated_at if entry else None,
            calibration=self.fit.report if self.fit else None,
            r2_live=heard.r2_live if heard else None,
            feedback=heard,
            record=self.tape.status() if self.tape else None,
            recent=self._recent(min(recent, limits.RECENT_BINS)) if recent else None,
        )

    def info(self) -> dict[str, Any]:
        import msgspec

        return msgspec.json.decode(msgspec.json.encode(self.view()))

    def _calibrate(self, request: CalibrationRequest) -> CalibrationReport:
        fit = self.propose(request)
        if fit.report.applied:
            if self.tape:
                self.tape.calibrated_on(self.decoder, request, fit)
            self._advance_to(fit)
        return fit.report

    def _feedback(
        self, start: int, emg: np.ndarray, muscles: list[str] | None, learning: bool
    ) -> FeedbackReport:
        self._finish_lesson(0)
        bins = self.hear(start, emg, muscles, learning)
        if self.heard and self.fit and not self._learning and (lesson := self.heard.lesson()):
            self._learning = _LEARNER.submit(learn, self.decoder, self.fit, lesson)
            self._finish_lesson(lesson.patience_s)
        return self.feedback_report(bins)

    def _finish_lesson(self, patience_s: float) -> None:
        if (learning := self._learning) and wait([learning], patience_s).done:
            self._learning = None
            fit = learning.result()
            if fit.report.applied:
                self._advance_to(fit)
            if self.heard:
                self.heard.problems = fit.report.problems

    def _advance_to(self, fit: Fit) -> None:
        if self.fit and not fit.continues(self.fit):
            self._earlier = [*self._earlier, self.fit][1 - limits.HISTORY :]
        self.adopt(fit)

    def _recent(self, bins: int) -> RecentBins:
        if not (trail := self._state and self._state.trail):
            return RecentBins(self.next, [], [])
        first = max(trail.end - bins, trail.unbroken_from)
        spikes, emg = trail.between(first, trail.end)
        truth = self.heard.truth(first, trail.end) if self.heard else None
        rows = None if truth is None else np.where(np.isnan(truth), np.array(None), truth).tolist()
        return RecentBins(first, spikes.tolist(), emg.tolist(), rows)

    def _skip(self, bins: int) -> None:
        # Before the first bin there is nothing to leave a gap in, and bin 0 is where the age is checked.
        self.next += bins if self.next else 0

    def _export(self) -> bytes:
        if self.fit is None:
            raise NotFoundError("This session has no calibration.", "no_calibration")
        return dump_calibration(self.decoder, self.fit)

    def _import(self, content: bytes) -> None:
        self._advance_to(load_calibration(self.decoder, content).on(self.decoder.name))


def step_together(sessions: Sequence[Session], spikes: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Take sessions of one decoder and layout through equally many bins of uint8 counts, as one batch."""
    for session, counts in zip(sessions, spikes, strict=True):
        session.check(counts)
    states = [session.state for session in sessions]
    calibrations, hidden = [state.calibration for state in states], [state.hidden for state in states]
    steps = decode_batch(sessions[0].decoder, calibrations, hidden, spikes)
    return list(map(Session.take, sessions, spikes, steps))
