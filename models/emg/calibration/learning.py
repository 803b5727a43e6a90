"""Learning from a few seconds of feedback, behind the guards that a calibration has."""

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cortexserve.errors import InputError
from cortexserve.wire.decoding import Problem, Window
from models.emg.calibration import checks
from models.emg.calibration.bins import arrange_bins
from models.emg.calibration.files import Fit
from models.emg.calibration.matching import Rig
from models.emg.calibration.updating import add_bins
from models.emg.calibration.weighing import with_evidence
from models.emg.decoder import Decoder
from models.emg.scores import r2

# A lesson must agree with the output by this share of what the calibration's bins did. In a few seconds wrong
# EMG can do so by chance, so after one that was wrong it takes more.
TRUST, TRUST_AFTER_FAULT = 0.5, 0.8
WRONG_EMG = ("emg_unrelated", "emg_misaligned", "emg_columns_swapped")
# Muscles often move together, so even swapped columns fit for a few lessons in a row. Each wrong lesson adds
# this much doubt, each sound one takes away 1, and nothing is learned under more than one wrong lesson's.
DOUBT, MOST_DOUBT = 2, 6
IN_DOUBT = Problem(
    "emg_in_doubt", "The feedback was wrong a moment ago. Learning goes on once it stays right."
)


@dataclass(frozen=True)
class Lesson:
    """Bins to learn from, with the EMG in the decoder's order. Each window opens with bins that have no EMG.

    `patience_s` is above zero only if they came over twice as fast as real time. A replay then waits that
    long for the lesson, and so gets what a rig would have got.
    """

    windows: list[Window]
    last_problems: list[Problem]
    doubt: int
    patience_s: float


def doubt_after(doubt: int, problems: list[Problem]) -> int:
    """The doubt about the feedback, after a lesson that had these problems. Rest says nothing either way."""
    if problems and problems[0].code in WRONG_EMG:
        return min(MOST_DOUBT, doubt + DOUBT)
    return doubt if checks.TOO_STILL in problems[:1] else max(0, doubt - 1)


def learn(decoder: Decoder, current: Fit, lesson: Lesson) -> Fit:
    """The fit after a lesson. If its action is `kept`, its problems say why nothing was learned."""

    def kept(*problems: Problem) -> Fit:
        outcome: Any = {"action": "kept", "applied": False, "reason": problems[0].detail}
        return current._replace(report=replace(current.report, problems=list(problems), **outcome))

    layout, scaling = current.calibration.layout, current.calibration.scaling
    try:
        rig = Rig(current.calibration.width, len(layout.muscles))
        bins = arrange_bins(lesson.windows, layout, rig, current.calibration.columns)
    except InputError as error:
        return kept(Problem(error.code, error.detail))
    if not len(bins):
        return kept(*checks.unused(bins, bins.stuck))
    features, prediction = bins.through(decoder, scaling)
    output = current.calibration.readout(features, prediction)
    old = with_evidence(current, features, output)
    suspects = [
        name for last in lesson.last_problems if last.code == "emg_channel_faulty" for name in last.muscles
    ]
    faults, faulty = checks.screen(
        bins, output, old, TRUST_AFTER_FAULT if lesson.doubt >= DOUBT else TRUST, suspects
    )
    if not faults and lesson.doubt > DOUBT:
        faults = [IN_DOUBT]
    problems, emg = checks.unused(bins, faulty), np.where(faulty, np.nan, bins.labels)
    if faults:
        # Rest says nothing either way, so the doubts about the EMG before it stand.
        doubts = lesson.last_problems if faults == [checks.TOO_STILL] else problems
        return kept(*dict.fromkeys([*faults, *doubts]))
    new = add_bins(old, features, prediction, emg, follow=True)
    assert new.evidence
    report = replace(
        current.report,
        action="learned",
        reason="The readout follows the feedback.",
        bins=len(bins) + current.learned_bins,
        r2_current=r2(emg, output),
        problems=problems,
    )
    now, share = time.time(), len(bins) / new.evidence.bins
    return Fit(new, report, now, now - (1 - share) * (now - current.calibrated_at))
