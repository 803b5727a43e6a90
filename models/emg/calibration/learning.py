"""Learning from a few seconds of feedback, behind the guards that a calibration has."""

import time
from dataclasses import replace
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


def learn(decoder: Decoder, current: Fit, windows: list[Window]) -> Fit:
    """The fit after a lesson. If its action is `kept`, its problems say why nothing was learned."""

    def kept(*problems: Problem) -> Fit:
        outcome: Any = {"action": "kept", "applied": False, "reason": problems[0].detail}
        return current._replace(report=replace(current.report, problems=list(problems), **outcome))

    layout, scaling = current.calibration.layout, current.calibration.scaling
    try:
        rig = Rig(current.calibration.width, len(layout.muscles))
        bins = arrange_bins(windows, layout, rig, current.calibration.columns)
    except InputError as error:
        return kept(Problem(error.code, error.detail))
    if not len(bins):
        return kept(*checks.unused(bins, bins.stuck))
    features, prediction = bins.through(decoder, scaling)
    output = current.calibration.readout(features, prediction)
    old = with_evidence(current, features, output)
    assert old.evidence
    if faults := list(
        filter(None, [checks.other_unit(bins, output), checks.lag_behind_output(bins, output)])
    ):
        return kept(*faults)
    faulty = checks.faulty_muscles(bins, output, old.evidence)
    emg = np.where(faulty, np.nan, bins.labels)
    new = add_bins(old, features, prediction, emg, follow=True)
    assert new.evidence
    report = replace(
        current.report,
        action="learned",
        reason="The readout follows the feedback.",
        bins=len(bins) + current.learned_bins,
        r2_current=r2(emg, output),
        problems=checks.unused(bins, faulty),
    )
    now, share = time.time(), len(bins) / new.evidence.bins
    return Fit(new, report, now, now - (1 - share) * (now - current.calibrated_at))
