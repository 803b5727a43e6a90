"""Weighing new bins against the calibration in force: add them, replace it, or keep it."""

import time
from dataclasses import replace
from functools import cached_property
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
from models.emg.scaling import UnitStatistics
from models.emg.scores import moments, r2, r2_per_muscle

# A top-up must agree with the output by this share of what the calibration's own bins did.
TRUST = 0.3
# A new fit replaces the calibration only if it leaves under this share of the error that adding does, and the
# calibration's error has grown by `WORN`. So a narrow fit, which is good only on its own bins, is added.
CLEARLY_BETTER, WORN = 0.95, 1.5
# Once its error is this many times a new fit's, only a much worse fit gives way to adding.
COLLAPSED, MUCH_WORSE = 1.5, 1.3
# One of over this many times the bins replaces it even if slightly worse, since it brings a better adapter.
MUCH_LONGER, SLIGHTLY_WORSE = 1.5, 1.15
# Either way, the muscles must show this share of their usual variance, or it has not seen every movement.
COVERED = 0.55
# Spikes alone fit the input anew if this share of the units have changed their rate by this |log ratio|.
CHANGED_SHARE, CHANGED = 0.1, 0.6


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
    return replace(report, problems=[*problems, *(each for each in report.problems if each not in problems)])


def _spikes_alone(decoder: Decoder, bins: Bins, request: CalibrationRequest, current: Fit | None) -> Outcome:
    fitting.check_length(decoder, bins)
    usual = current.calibration if current else decoder.uncalibrated
    assert usual
    new, report, faults = fitting.rescaled(decoder, bins, usual), bins.report(), []
    if fault := checks.dead_array(bins, usual.statistics, checks.MOSTLY_DEAD):
        faults.append(fault)
    elif current and usual.evidence:
        output = new.readout(*bins.through(decoder, new.scaling))
        faults += [checks.TOO_STILL] if checks.is_still(None, output, usual.evidence) else []
    if faults and not request.force:
        return _kept(new, report, faults)
    if current and current.has_seen_emg and current.is_stale:
        faults.append(Problem("readout_old", "The readout is over 12 hours old, and only EMG renews it."))
    report, asked = _noting(report, faults), request.mode == "replace" or request.force
    if current and usual.evidence and not asked and (request.mode == "add" or not _has_changed(bins, usual)):
        share = len(bins) / (len(bins) + usual.evidence.bins)
        pairs = zip(vars(usual.statistics).values(), vars(bins.statistics).values(), strict=True)
        statistics = UnitStatistics(*(old + share * (own - old) for old, own in pairs))
        scaling = replace(decoder.scaling(statistics), adapter=usual.scaling.adapter)
        pooled = replace(new, statistics=statistics, scaling=scaling)
        return Outcome(
            "added", "The units fire much as they did, so their rates are pooled.", pooled, report, 0
        )
    return Outcome("replaced", "The input is fitted to these spikes, and the readout stays.", new, report, 0)


def _has_changed(bins: Bins, usual: Calibration) -> bool:
    floor = 1.0 * bins.layout.bin_size_s  # a spike a second, so that rare spikes do not sway the ratio
    ratios = (bins.statistics.rate + floor) / (usual.statistics.rate + floor)
    return bool((np.abs(np.log(ratios)) > CHANGED).mean() > CHANGED_SHARE)


def _with_emg(decoder: Decoder, bins: Bins, request: CalibrationRequest, current: Fit | None) -> Outcome:
    if current is None or request.mode == "replace" or not len(bins):
        fitting.check_length(decoder, bins)
    if current is None:
        alone = _Afresh(decoder, bins, None)
        return alone.outcome("The session had no calibration of these units.", request.force)
    trial = _Trial(decoder, bins, current)
    if request.mode == "add" or len(bins) < fitting.needed_bins(decoder, bins):
        return trial.outcome("They are a top-up.", request.force)
    if request.mode == "replace" or request.force:
        return _Afresh(decoder, bins, trial).outcome("It was asked for.", request.force)
    if not current.has_seen_emg:
        return _Afresh(decoder, bins, trial).outcome("The calibration in force had no EMG.")
    if current.is_stale:
        return _Afresh(decoder, bins, trial).outcome("The calibration in force is over 12 hours old.")
    # Changed units explain EMG that is unrelated to the output. They explain no other fault.
    if any(fault.code != "emg_unrelated" for fault in trial.faults):
        return trial.outcome()
    afresh = _Afresh(decoder, bins, trial)
    if trial.faults and any(fault.code == "emg_misaligned" for fault in afresh.faults):
        return afresh.outcome()
    same_spikes = np.array_equal(bins.statistics.rate, current.calibration.statistics.rate)
    same_bins = same_spikes and len(bins) == current.report.bins
    if same_bins and not (trial.faults or afresh.faults or trial.faulty.any()):
        # As when a request is sent again, which must not count its bins twice.
        return afresh.outcome("They are the bins that the calibration in force was fitted on.")
    if not afresh.faults and (reason := trial.reason_to_give_way(afresh.report)):
        return afresh.outcome(reason)
    return trial.outcome("They do best together with the calibration in force.")


class _Trial:
    """The calibration in force on the new bins, as it is and with them added."""

    def __init__(self, decoder: Decoder, bins: Bins, current: Fit) -> None:
        features, prediction = bins.through(decoder, current.calibration.scaling)
        self.output = output = current.calibration.readout(features, prediction)
        self.old = with_evidence(current, features, output)
        assert self.old.evidence
        self._usual, self._inputs = self.old.evidence, (features, prediction)
        self.r2_current = r2(bins.labels, output)
        self.faults, faulty = checks.screen(bins, output, self.old, TRUST)
        self._emg, self._problems = np.where(faulty, np.nan, bins.labels), checks.unused(bins, faulty)
        self.bins, self.faulty = bins, faulty
        # A trial or two weigh too little to do harm by being still.
        if self.faults == [checks.TOO_STILL] and len(bins) < self._usual.bins / 8:
            self.faults = []

    @cached_property
    def _unseen(self) -> np.ndarray:
        """The cross-validated output, with the bins added."""
        emg, (features, prediction), unseen = self._emg, self._inputs, self.output.copy()
        for fold in np.array_split(np.arange(len(emg)), FOLDS) if len(emg) >= FOLDS else ():
            others = np.delete(np.arange(len(emg)), fold)
            fitted = add_bins(self.old, features[others], prediction[others], emg[others], follow=False)
            unseen[fold] = fitted.readout(features[fold], prediction[fold])
        return unseen

    @property
    def report(self) -> CalibrationReport:
        emg, unseen = self.bins.labels if self.faults else self._emg, self._unseen
        return replace(
            self.bins.report(),
            r2_current=self.r2_current,
            r2_after=r2(emg, unseen),
            r2_per_muscle=r2_per_muscle(emg, unseen),
            problems=self._problems,
        )

    def reason_to_give_way(self, afresh: CalibrationReport) -> str | None:
        emg = self.bins.labels
        usual, (counts, _, variance) = self._usual, moments(emg)
        seen, added, own = counts > 0, r2(emg, self._unseen), afresh.r2_after
        shown = np.minimum(np.maximum(variance, moments(self.output)[2]), usual.emg_variance)[seen]
        if added is None or own is None or shown.sum() < COVERED * usual.emg_variance[seen].sum():
            return None
        if len(self.bins) > MUCH_LONGER * usual.bins and 1 - own < SLIGHTLY_WORSE * (1 - added):
            return "They are far more than the calibration in force had."
        error = moments((emg - self.output) ** 2)[1].sum() / variance.sum()
        worn = error > WORN * usual.error[seen].sum() / usual.emg_variance[seen].sum()
        collapsed = error > COLLAPSED * (1 - own)
        if worn and 1 - own < (MUCH_WORSE if collapsed else CLEARLY_BETTER) * (1 - added):
            return f"The calibration in force scores only {1 - error:.2f} on them, and a new one {own:.2f}."
        return None

    def outcome(self, reason: str = "", force: bool = False) -> Outcome:
        if self.faults and not force:
            return _kept(self.old, self.report, self.faults)
        new = self.bins.wired(add_bins(self.old, *self._inputs, self._emg, follow=False))
        if len(self.bins) >= fitting.MIN_BINS:
            new = replace(new, watched_rate=self.bins.statistics.rate)
        share = len(self.bins) / (len(self.bins) + self._usual.bins)
        return Outcome("added", reason, new, _noting(self.report, self.faults), share)


class _Afresh:
    """A calibration of the new bins alone, and what bars it."""

    def __init__(self, decoder: Decoder, bins: Bins, trial: _Trial | None) -> None:
        self._decoder, self._previous = decoder, trial.old if trial else None
        self._plain, report = fitting.fit_plainly(decoder, bins, self._previous)
        assert report.r2_per_muscle
        faulty = checks.faulty_alone(bins, report.r2_per_muscle)
        if trial:
            # Changed units also part a muscle from its output, but then it can be fitted anew.
            faulty |= trial.faulty & np.array([(score or 0) < 0.2 for score in report.r2_per_muscle])
        # If no muscle is left, the fault is in the whole, and its score will say so.
        faulty &= np.isfinite(bins.labels[:, ~faulty]).any()
        problems, self._bins = checks.unused(bins, faulty), bins.without(faulty)
        if faulty.any():
            self._plain, report = fitting.fit_plainly(decoder, self._bins, self._previous)
        self.report = replace(report, r2_current=trial.r2_current if trial else None, problems=problems)

    @cached_property
    def faults(self) -> list[Problem]:
        bins, score, usual = self._bins, self.report.r2_after, self._previous or self._decoder.uncalibrated
        assert score is not None
        if usual and (fault := checks.dead_array(bins, usual.statistics, checks.MOSTLY_DEAD_WITH_EMG)):
            return [fault]
        own = self._decoder.uncalibrated
        output = own.readout(*bins.through(self._decoder, self._plain.scaling)) if own else None
        # A checkpoint whose own output follows the EMG in step knows better than the units do.
        if output is not None and checks.agreement(bins.labels, output) > checks.FOLLOWS:
            fault = checks.lag_behind_output(bins, output)
        else:
            fault = checks.lag_behind_units(bins, score)
        if fault:
            return [fault]
        if checks.is_still_alone(bins.labels, score):
            return [checks.REST_OR_NOISE]
        if score <= 0:
            detail = (
                f"The cross-validated R² is {score:.2f}, no better than a constant. Check that spikes and "
                "EMG belong together, or record for longer."
            )
            return [Problem("no_fit", detail)]
        if output is not None:
            return list(filter(None, [checks.swapped_muscles(bins, output)]))
        # With no readout to fall back on, the muscle would be a constant.
        return (
            [] if usual else [fault for fault in self.report.problems if fault.code == "emg_channel_faulty"]
        )

    def outcome(self, reason: str = "", force: bool = False) -> Outcome:
        if self.faults and not force:
            return _kept(self._plain, self.report, self.faults)
        calibration = fitting.adapted(self._decoder, self._bins, self._plain, self._previous)
        return Outcome("replaced", reason, calibration, _noting(self.report, self.faults))
