"""Weighing new bins against the calibration in force: add them, replace it, or keep it."""

import time
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cortexserve.errors import ConflictError, InputError
from cortexserve.wire.decoding import Action, CalibrationReport, CalibrationRequest, Problem
from models.emg.calibration import checks, fitting
from models.emg.calibration.bins import Bins, read_bins
from models.emg.calibration.files import Fit
from models.emg.calibration.ridge import FOLDS
from models.emg.calibration.updating import add_bins, presume
from models.emg.decoder import Calibration, Decoder
from models.emg.scores import r2, r2_per_muscle

# With this share of the units dead, the array is at fault. EMG shows what the rest can do, so it allows more.
MOSTLY_DEAD, MOSTLY_DEAD_WITH_EMG = 0.5, 0.65
# Bins hold too little movement if they vary by under this share of the calibration in force.
STILL = 0.3
# A new fit replaces a longer one only if it leaves under this share of the error that adding does.
CLEARLY_BETTER = 0.9
# One of over this many times the bins replaces it even if slightly worse, since it brings a better adapter.
MUCH_LONGER, SLIGHTLY_WORSE = 1.5, 1.15


class Outcome(NamedTuple):
    """`share` is how much of the readout now rests on the new bins."""

    action: Action
    reason: str
    calibration: Calibration
    report: CalibrationReport
    share: float = 1.0


def weigh(decoder: Decoder, request: CalibrationRequest, current: Fit | None) -> Fit:
    """The fit that the request leads to. If its action is `kept`, it is the one that was turned down."""
    if request.mode not in ("auto", "add", "replace"):
        raise InputError("mode must be auto, add or replace.")
    bins, now = read_bins(decoder, request, current and current.calibration), time.time()
    # A decoder without weights takes a rig with other units as a new animal.
    current = current if current and current.calibration.layout == bins.layout else None
    if request.mode == "add" and current is None:
        raise ConflictError("This session has no calibration of these units to add to.", "not_calibrated")
    weighed = _spikes_alone if bins.emg is None else _with_emg
    action, reason, calibration, report, share = weighed(decoder, bins, request, current)
    applied = action != "kept" and not request.dry_run
    outcome: Any = {"applied": applied, "dry_run": request.dry_run, "decoder": decoder.name}
    report = replace(report, action=action, reason=reason, **outcome)
    # The readout is as old as the EMG that it rests on, on average.
    readout_at = (
        now - (1 - share) * (now - current.calibrated_at) if current and current.has_seen_emg else None
    )
    return Fit(calibration, report, now, readout_at)


def with_evidence(current: Fit, features: np.ndarray, output: np.ndarray) -> Calibration:
    """The calibration, with evidence presumed if it is of format 1 or its readout is the checkpoint's."""
    calibration = current.calibration
    if calibration.evidence:
        return calibration
    bins = current.report.bins if current.has_seen_emg else fitting.MIN_BINS
    return replace(calibration, evidence=presume(features, output, bins, calibration.layout.bin_size_s))


def _kept(calibration: Calibration, report: CalibrationReport, faults: list[Problem]) -> Outcome:
    return Outcome("kept", faults[0].detail, calibration, _noting(report, faults))


def _noting(report: CalibrationReport, problems: list[Problem]) -> CalibrationReport:
    return replace(report, problems=[*problems, *report.problems])


def _spikes_alone(decoder: Decoder, bins: Bins, request: CalibrationRequest, current: Fit | None) -> Outcome:
    fitting.check_length(decoder, bins)
    usual = current.calibration if current else decoder.uncalibrated
    assert usual
    new, report, faults = fitting.rescaled(decoder, bins, usual), bins.report(), []
    if (dead := checks.dead_share(bins, usual.statistics)) > MOSTLY_DEAD:
        faults.append(checks.dead_array(dead))
    if faults and not request.force:
        return _kept(new, report, faults)
    if current and current.has_seen_emg and current.is_stale:
        faults.append(Problem("readout_old", "The readout is over 12 hours old, and only EMG renews it."))
    reason = "The input is fitted to these spikes, and the readout stays."
    return Outcome("replaced", reason, new, _noting(report, faults), 0.0)


def _with_emg(decoder: Decoder, bins: Bins, request: CalibrationRequest, current: Fit | None) -> Outcome:
    whole = len(bins) >= fitting.needed_bins(decoder, bins)
    if current is None or request.mode == "replace" or not len(bins):
        fitting.check_length(decoder, bins)
    if current is None or not whole or request.mode == "add":
        return _top_up(decoder, bins, request, current) if current else _afresh(decoder, bins, request, None)
    if request.mode == "replace" or request.force:
        return _afresh(decoder, bins, request, current, "It was asked for.")
    if not current.has_seen_emg:
        return _afresh(decoder, bins, request, current, "The calibration in force had no EMG.")
    if current.is_stale:
        return _afresh(decoder, bins, request, current, "The calibration in force is over 12 hours old.")

    return _afresh(decoder, bins, request, current, "They make a whole calibration.")


def _afresh(
    decoder: Decoder,
    bins: Bins,
    request: CalibrationRequest,
    current: Fit | None,
    reason: str = "The session had no calibration of these units.",
) -> Outcome:
    previous, r2_current = current and current.calibration, None
    if previous:
        r2_current = r2(bins.labels, previous.readout(*bins.through(decoder, previous.scaling)))
    plain, report = fitting.fit_plainly(decoder, bins, previous)
    report = replace(report, r2_current=r2_current, problems=checks.unused(bins, bins.stuck))
    faults = _faults_alone(decoder, bins, report, previous)
    if faults and not request.force:
        return _kept(plain, report, faults)
    return Outcome(
        "replaced", reason, fitting.adapted(decoder, bins, plain, previous), _noting(report, faults)
    )


def _faults_alone(
    decoder: Decoder, bins: Bins, report: CalibrationReport, previous: Calibration | None
) -> list[Problem]:
    """What bars these bins from making a calibration of their own."""
    faults = [checks.lag_behind_units(bins)]
    usual = previous or decoder.uncalibrated
    if usual and (dead := checks.dead_share(bins, usual.statistics)) > MOSTLY_DEAD_WITH_EMG:
        faults.insert(0, checks.dead_array(dead))
    if not usual:
        faults += [problem for problem in report.problems if problem.code == "emg_channel_faulty"]
    assert report.r2_after is not None
    if report.r2_after <= 0:
        detail = (
            f"The cross-validated R² is {report.r2_after:.2f}, no better than a constant. Check that spikes "
            "and EMG belong together, or record for longer."
        )
        faults.append(Problem("no_fit", detail))
    return list(filter(None, faults))


def _top_up(decoder: Decoder, bins: Bins, request: CalibrationRequest, current: Fit) -> Outcome:
    features, prediction = bins.through(decoder, current.calibration.scaling)
    output = current.calibration.readout(features, prediction)
    old = with_evidence(current, features, output)
    assert old.evidence
    emg = bins.labels
    unseen = np.empty_like(output)
    for fold in np.array_split(np.arange(len(emg)), min(FOLDS, len(emg))):
        others: Any = [np.delete(part, fold, axis=0) for part in (features, prediction, emg)]
        fitted = add_bins(old, others[0], others[1], others[2], follow=False) if len(others[0]) else old
        unseen[fold] = fitted.readout(features[fold], prediction[fold])
    scores: Any = {"r2_current": r2(emg, output), "r2_after": r2(emg, unseen)}
    report = replace(bins.report(), r2_per_muscle=r2_per_muscle(emg, unseen), **scores)
    faults = list(filter(None, [checks.other_unit(bins, output), checks.lag_behind_output(bins, output)]))
    if faults and not request.force:
        return _kept(old, report, faults)
    new = bins.wired(add_bins(old, features, prediction, emg, follow=False))
    share = len(bins) / (len(bins) + old.evidence.bins)
    return Outcome("added", "They agree with the calibration in force.", new, report, share)
