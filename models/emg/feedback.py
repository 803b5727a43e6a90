"""What a session does with the true EMG of bins that it has decoded: score itself, and gather lessons."""

import time
from collections import deque

import numpy as np

from cortexserve.errors import ConflictError, InputError
from cortexserve.wire import limits
from cortexserve.wire.decoding import Drift, FeedbackReport, Problem, Window
from models.emg.calibration.bins import MAX_EMG
from models.emg.calibration.learning import Lesson, doubt_after
from models.emg.decoder import Calibration
from models.emg.scores import scores
from models.emg.trail import LEAD_BINS, Trail

# The running R² covers so many seconds of feedback, and gives advice once it has half of them.
SCORED_S = 60
# A good day's minutes fall up to about 0.2 below its calibration's own score.
FALL = 0.25
# For that, a minute counts as varying by at least this share of what the calibration did.
LEAST_VARIANCE = 0.5
# The readout learns from this much feedback at a time.
LESSON_S = 5.0
# While learning is held up, only so much of the newest feedback waits for it.
BACKLOG_S = 60.0


class Feedback:
    """Made by a session's first feedback, so that a session without any pays nothing."""

    def __init__(self, calibration: Calibration, trail: Trail, first: int) -> None:
        layout = calibration.layout
        self._muscles, self._bin_size_s = layout.muscles, layout.bin_size_s
        self._second = max(1, round(1 / layout.bin_size_s))
        self._numbers = np.full(trail.reach, -1)
        self._truth = np.zeros((trail.reach, len(layout.muscles)), np.float32)
        self._gathered_from = trail.began_at
        self.begin_again(first)

    def begin_again(self, first: int) -> None:
        """Under another calibration, which answers only for the bins from number `first` on."""
        self._first, self._bins, self._best = first, 0, -np.inf
        # For each second: the number of values, their sum, their sum of squares, and the squared error.
        self._sums = np.zeros((SCORED_S, 4, len(self._muscles)))
        self._centre = np.full(len(self._muscles), np.nan)
        self._waiting: deque[tuple[int, np.ndarray, np.ndarray]] = deque()
        self._waiting_bins, self._gathered_to = 0, -1
        self.problems: list[Problem] = []
        self._doubt = 0

    def add(self, trail: Trail, start: int, emg: np.ndarray, learn: bool) -> int:
        """Take the EMG from bin `start` on, and give how many bins were new. A repeated bin counts once."""
        end = start + len(emg)
        if end > trail.end:
            raise ConflictError(
                f"Feedback is for bins that have been decoded, and the session's next is {trail.end}.",
                "not_decoded",
                expected=trail.end,
            )
        if end <= trail.end - trail.reach:
            raise ConflictError(
                f"Feedback must come within {limits.FEEDBACK_S} s of its bins, and the session is at bin "
                f"{trail.end}. Send older EMG, with its spikes, as a calibration.",
                "feedback_too_late",
            )
        if (np.abs(emg) > MAX_EMG).any():
            raise InputError("The emg holds a value too large to be EMG (over 1e12).")
        first = max(start, trail.end - trail.reach)
        numbers, emg = np.arange(first, end), emg[first - start :]
        rows, (spikes, decoded) = numbers % trail.reach, trail.between(first, end)
        new = (self._numbers[rows] != numbers) & np.isfinite(emg + decoded).any(axis=1)
        self._numbers[rows[new]], self._truth[rows[new]] = numbers[new], emg[new]
        scored = new & (numbers >= self._first)
        self._score(emg[scored], decoded[scored])
        if learn and scored.any():
            self._gather(trail, numbers[scored], spikes[scored], emg[scored])
        return int(new.sum())

    def truth(self, first: int, end: int) -> np.ndarray:
        """The EMG that has come for these bins, and NaN where none has."""
        numbers = np.arange(first, end)
        rows = numbers % len(self._numbers)
        return np.where((self._numbers[rows] == numbers)[:, None], self._truth[rows], np.nan)

    def report(self, bins: int, learned_bins: int, drift: Drift) -> FeedbackReport:
        r2, each = scores(*self._squares())
        scored = round(self._sums[:, 0].max(axis=1).sum())
        return FeedbackReport(bins, r2, each, self._muscles, scored, learned_bins, self.problems, drift)

    def has_fallen(self, calibration: Calibration, promised: float | None) -> bool:
        """Whether the score is far under the calibration's own or, if that has none, under its best."""
        if self._bins < SCORED_S // 2 * self._second:
            return False
        error, total = self._squares()
        if calibration.evidence:
            # At rest there is little to explain, so R² is low though the error is small.
            usual = LEAST_VARIANCE * calibration.evidence.emg_variance * self._sums[:, 0].sum(axis=0)
            total = usual if usual.sum() > total.sum() else total
        if not total.any():
            return False
        score = 1 - error.sum() / total.sum()
        self._best = max(self._best, score)
        return bool(score < 0 or score < (self._best if promised is None else promised) - FALL)

    def lesson(self) -> Lesson | None:
        """What has been gathered, once it is enough. It is given once."""
        seconds, now = self._waiting_bins * self._bin_size_s, time.monotonic()
        if seconds < LESSON_S - 1e-9:
            return None
        runs: list[list[tuple[np.ndarray, np.ndarray]]] = []
        for leads, spikes, emg in self._waiting:
            if leads or not runs:
                runs.append([])
            runs[-1].append((spikes, emg))
        windows = [Window(*map(np.concatenate, zip(*run, strict=True))) for run in runs]
        patience_s = max(0.0, min(seconds, 4 * LESSON_S) / 2 - (now - self._gathered_from))
        self._waiting.clear()
        self._waiting_bins, self._gathered_to, self._gathered_from = 0, -1, now
        self._doubt = doubt_after(self._doubt, self.problems)
        return Lesson(windows, self.problems, self._doubt, patience_s)

    def _gather(self, trail: Trail, numbers: np.ndarray, spikes: np.ndarray, emg: np.ndarray) -> None:
        first, end = int(numbers[0]), int(numbers[-1]) + 1
        leads = not 0 <= first - self._gathered_to <= LEAD_BINS or self._gathered_to < 0
        opening = max(0, first - LEAD_BINS) if leads else self._gathered_to
        if end - opening > len(numbers):
            spikes, decoded = trail.between(opening, end)
            padded = np.full(decoded.shape, np.nan)
            padded[numbers - opening] = emg
            came = np.isfinite(decoded[:, 0])
            spikes, emg = spikes[came], padded[came]
        self._waiting.append((leads, spikes, emg))
        self._waiting_bins += len(numbers)
        self._gathered_to = end
        while self._waiting_bins * self._bin_size_s > BACKLOG_S:
            self._waiting_bins -= int(np.isfinite(self._waiting.popleft()[2]).any(axis=1).sum())

    def _score(self, truth: np.ndarray, decoded: np.ndarray) -> None:
        known = np.isfinite(truth)
        if len(truth) and np.isnan(self._centre).any():
            # Sums about a value of the signal itself lose nothing to a large offset.
            self._centre = np.where(np.isnan(self._centre), np.fmax.reduce(truth), self._centre)
        centred = truth - self._centre
        terms = np.where(known, [known, centred, centred**2, (truth - decoded) ** 2], 0)
        while terms.shape[1]:
            second, filled = divmod(self._bins, self._second)
            part, terms = terms[:, : self._second - filled], terms[:, self._second - filled :]
            if not filled:
                self._sums[second % SCORED_S] = 0
            self._sums[second % SCORED_S] += part.sum(axis=1)
            self._bins += part.shape[1]

    def _squares(self) -> tuple[np.ndarray, np.ndarray]:
        count, sums, squares, error = self._sums.sum(axis=0)
        total = squares - sums**2 / np.maximum(count, 1)
        return error, np.where(total > 1e-12 * squares, total, 0)
