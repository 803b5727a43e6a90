"""Fitting a decoder afresh to one day: the input from its spikes, and the readout from its EMG."""

from dataclasses import replace

import numpy as np

from cortexserve.errors import InputError, LimitError
from cortexserve.wire.decoding import CalibrationReport
from models.emg.calibration.adapter import Windows, match_units, refine
from models.emg.calibration.bins import Bins
from models.emg.calibration.ridge import fit_ridge
from models.emg.calibration.updating import summarise
from models.emg.decoder import Calibration, Decoder, Readout
from models.emg.levels import levels
from models.emg.scaling import Scaling
from models.emg.scores import moments, r2, r2_per_muscle

MIN_BINS = 400
MIN_SECONDS_WITHOUT_WEIGHTS = 20.0
MIN_BINS_PER_MUSCLE = 100
# Each pattern of missing EMG takes a fit of its own, whose work grows with the cube of the features.
MAX_FIT_WORK = 2 * 3072**3
# EMG that is this many times larger or smaller than the output is in another unit.
OTHER_UNIT = 10.0
FLAT_EMG = "The EMG does not vary, so there is nothing to fit: check its recording."


def needed_bins(decoder: Decoder, bins: Bins) -> int:
    seconds = 0 if decoder.uncalibrated else MIN_SECONDS_WITHOUT_WEIGHTS
    return max(MIN_BINS, round(seconds / bins.layout.bin_size_s))


def check_length(decoder: Decoder, bins: Bins) -> None:
    if bins.stuck.any() and not len(bins):
        raise InputError(FLAT_EMG, "flat_emg")
    if len(bins) < (needed := needed_bins(decoder, bins)):
        raise InputError(
            f"A calibration needs at least {needed} bins ({needed * bins.layout.bin_size_s:g} s) that are "
            f"not masked, missing or silent, but this has {len(bins)}. A top-up may be shorter.",
            "calibration_too_short",
        )


def rescaled(decoder: Decoder, bins: Bins, previous: Calibration | None) -> Calibration:
    """The readout of `previous`, or else the checkpoint's, on the input that these spikes call for."""
    kept = previous or decoder.uncalibrated
    assert kept
    scaling = _scaling(decoder, bins, kept.scaling.adapter)
    return bins.wired(replace(kept, statistics=bins.statistics, scaling=scaling, watched_rate=None))


def fit_plainly(
    decoder: Decoder, bins: Bins, previous: Calibration | None
) -> tuple[Calibration, CalibrationReport]:
    """With an input that has not seen the EMG, and so does not flatter the cross-validated scores."""
    scaling = _scaling(decoder, bins, None)
    features, prediction = bins.through(decoder, scaling)
    calibration, unseen = _fit(decoder, bins, scaling, features, prediction, previous)
    emg, own = bins.labels, decoder.uncalibrated
    report = replace(
        bins.report(),
        r2_before=r2(emg, own.readout(features, prediction)) if own else None,
        r2_after=r2(emg, unseen),
        r2_per_muscle=r2_per_muscle(emg, unseen),
    )
    if report.r2_after is None:
        raise InputError(FLAT_EMG, "flat_emg")
    return calibration, report


def adapted(decoder: Decoder, bins: Bins, plain: Calibration, previous: Calibration | None) -> Calibration:
    """The `plain` fit of these bins again, once their EMG has refined its adapter."""
    if decoder.adaptable is None or plain.scaling.adapter is None:
        return plain
    windows = Windows(replace(plain.scaling, adapter=None)(bins.spikes), bins)
    scaling = replace(plain.scaling, adapter=refine(decoder.adaptable, windows, plain.scaling.adapter))
    return _fit(decoder, bins, scaling, *bins.through(decoder, scaling), previous)[0]


def size_ratio(emg: np.ndarray, output: np.ndarray) -> float:
    """How many times larger the EMG is than an output for the same bins, in the median muscle."""
    sizes = moments(emg**2)[1], moments(np.where(np.isfinite(emg), output, np.nan) ** 2)[1]
    both = (sizes[0] > 0) & (sizes[1] > 0)
    return float(np.sqrt(np.median(sizes[0][both] / sizes[1][both]))) if both.any() else 1.0


def _scaling(decoder: Decoder, bins: Bins, before: np.ndarray | None) -> Scaling:
    scaling = decoder.scaling(bins.statistics)
    if decoder.adaptable is None:
        return scaling
    return replace(
        scaling, adapter=match_units(decoder.adaptable, Windows(scaling(bins.spikes), bins), before)
    )


def _fit(
    decoder: Decoder,
    bins: Bins,
    scaling: Scaling,
    features: np.ndarray,
    prediction: np.ndarray,
    previous: Calibration | None,
) -> tuple[Calibration, np.ndarray]:
    """Fit each muscle on the bins where it is known. Gives the cross-validated output too."""
    emg, known = bins.labels, np.isfinite(bins.labels)
    fitted = known.sum(axis=0) >= MIN_BINS_PER_MUSCLE
    alike: dict[bytes, list[int]] = {}
    for muscle in np.flatnonzero(fitted).tolist():
        alike.setdefault(known[:, muscle].tobytes(), []).append(muscle)
    if len(alike) * features.shape[1] ** 3 > MAX_FIT_WORK:
        raise LimitError(
            "With this many units, the muscles must miss the same bins: leave those out with mask."
        )
    kept = previous if previous and previous.layout == bins.layout else decoder.uncalibrated
    parts, rest = _stand_in(kept, features, prediction, emg)
    unseen, penalties = np.full(emg.shape, np.nan), np.ones(emg.shape[1])
    for group in alike.values():
        rows = known[:, group[0]]
        cells = np.ix_(rows, group)
        ridge = fit_ridge(features[rows], prediction[cells], emg[cells], bins.layout.bin_size_s)
        unseen[cells], penalties[group], rest[group] = ridge.unseen, ridge.penalty, levels(emg[cells])[0]
        for name, part in vars(ridge.readout).items():
            parts[name][..., group] = part
    readout = Readout(**parts)
    filled = np.where(fitted, emg, readout(features, prediction))
    error = np.where(fitted, moments((emg - unseen) ** 2)[1], moments(filled)[2])
    evidence = summarise(features, filled, float(np.median(penalties[fitted])) if alike else 1.0, error)
    calibration = Calibration(bins.layout, bins.statistics, scaling, readout, 0, None, rest, evidence)
    return bins.wired(replace(calibration, emg_names=kept.emg_names if kept else None)), unseen


def _stand_in(
    kept: Calibration | None, features: np.ndarray, prediction: np.ndarray, emg: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The readout and resting level of a muscle without EMG: as they were, in the others' unit, or zero."""
    if kept is None:
        scale, bias, low, high, rest = np.zeros((5, emg.shape[1]), np.float32)
        return vars(Readout(scale, np.zeros((features.shape[1], len(rest))), bias, low, high)), rest
    ratio = size_ratio(emg, kept.readout(features, prediction))
    gain = np.float32(1 if 1 / OTHER_UNIT < ratio < OTHER_UNIT else ratio)
    return {name: part * gain for name, part in vars(kept.readout).items()}, kept.resting * gain
