"""Fitting a decoder to one day: the input scaling from its spikes, and the readout from its EMG."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cortexserve.counts import as_counts
from cortexserve.errors import InputError, LimitError
from cortexserve.wire.decoding import CalibrationReport, Window
from models.emg.calibration.matching import Rig
from models.emg.calibration.ridge import fit_readout
from models.emg.decoder import Calibration, Decoder, Readout, arrange
from models.emg.decoding import features_of
from models.emg.scaling import measure_units
from models.emg.scores import r2, r2_per_muscle

MIN_BINS = 400
MIN_SECONDS_WITHOUT_WEIGHTS = 20.0
MIN_BINS_PER_MUSCLE = 100
MAX_EMG = 1e12
# Each pattern of missing EMG takes a fit of its own, whose work grows with the cube of the features.
MAX_FIT_WORK = 2 * 3072**3


def calibrate(
    decoder: Decoder,
    windows: Sequence[Window],
    *,
    muscles: Sequence[str] | None = None,
    unit_ids: Sequence[str] | None = None,
    bin_size_s: float | None = None,
    previous: Calibration | None = None,
) -> tuple[Calibration, CalibrationReport]:
    """Fit a new calibration. Without EMG, the readout is that of `previous`, or else the checkpoint's."""
    windows = _checked(windows)
    labelled = [window for window in windows if window.emg is not None]
    emg_width = next((window.emg.shape[1] for window in labelled if window.emg is not None), None)
    rig = Rig(windows[0].spikes.shape[1], emg_width, muscles, unit_ids, bin_size_s)
    kept = (previous or decoder.uncalibrated) if decoder.uncalibrated or not labelled else None
    if not kept and not labelled:
        raise InputError(f"{decoder.name} has no weights, so its first calibration needs emg.", "emg_needed")
    layout = kept.layout if kept else rig.own_layout()
    columns = rig.unit_columns(layout)

    spikes = np.concatenate([window.spikes for window in windows])
    fitted = np.concatenate([_fitted_bins(window) for window in labelled or windows])
    seconds = 0 if decoder.uncalibrated else MIN_SECONDS_WITHOUT_WEIGHTS
    needed = max(MIN_BINS, round(seconds / layout.bin_size_s))
    if fitted.sum() < needed:
        raise InputError(
            f"A calibration needs at least {needed} bins ({needed * layout.bin_size_s:g} s) that are not "
            f"masked or missing, but this has {fitted.sum()}.",
            "calibration_too_short",
        )
    # With EMG the scaling takes every bin, as training does: a mask marks bad labels or rest, not bad spikes.
    arranged = arrange(spikes if labelled else spikes[fitted], columns)
    if not arranged.any():
        raise InputError("No unit fires in this calibration: check the rig's connection.", "no_spikes")
    statistics = measure_units(arranged, layout.bin_size_s)
    scaling = decoder.scaling(statistics)
    absent = [] if columns is None else np.flatnonzero(columns < 0).tolist()
    report = CalibrationReport(
        bins=int(fitted.sum()),
        muscles=layout.muscles,
        silent_units=np.flatnonzero(~spikes.any(axis=0)).tolist(),
        absent_units=[layout.unit_ids[unit] if layout.unit_ids else str(unit) for unit in absent],
    )
    if kept and not labelled:
        return Calibration(layout, statistics, scaling, kept.readout, rig.width, columns), report

    order = rig.muscle_columns(layout)
    labels = np.concatenate([window.emg for window in labelled if window.emg is not None])
    emg = np.where(order >= 0, labels[fitted][:, order], np.nan)
    runs = [features_of(decoder, layout, scaling(arrange(window.spikes, columns))) for window in labelled]
    features, prediction = (np.concatenate(parts)[fitted] for parts in zip(*runs, strict=True))
    readout, unseen = _fit_muscles(features, prediction, emg, layout.bin_size_s, kept)
    report = replace(report, r2_after=r2(emg, unseen), r2_per_muscle=r2_per_muscle(emg, unseen))
    if report.r2_after is None:
        raise InputError(
            "The EMG does not vary, so there is nothing to fit: check its recording.", "flat_emg"
        )
    if decoder.uncalibrated:
        report = replace(report, r2_before=r2(emg, decoder.uncalibrated.readout(features, prediction)))
    return Calibration(layout, statistics, scaling, readout, rig.width, columns), report


def _checked(windows: Sequence[Window]) -> list[Window]:
    if not windows:
        raise InputError("A calibration needs at least one window.")
    windows = [replace(window, spikes=as_counts(window.spikes)) for window in windows]
    for number, window in enumerate(windows):
        bins = len(window.spikes)
        if window.mask is not None and window.mask.shape != (bins,):
            raise InputError(f"The mask of window {number} must hold one value for each of its {bins} bins.")
        if window.emg is None:
            continue
        if window.emg.ndim != 2 or len(window.emg) != bins or not window.emg.size:
            raise InputError(f"The emg of window {number} must hold one row for each of its {bins} bins.")
        if (np.abs(window.emg) > MAX_EMG).any():
            raise InputError(f"The emg of window {number} holds a value too large to be EMG (over 1e12).")
    emg_widths = {window.emg.shape[1] for window in windows if window.emg is not None}
    if len({window.spikes.shape[1] for window in windows}) > 1 or len(emg_widths) > 1:
        raise InputError("Every window must have the same number of units, and of muscles.", "wrong_width")
    return windows


def _fitted_bins(window: Window) -> np.ndarray:
    mask = np.ones(len(window.spikes), bool) if window.mask is None else window.mask.astype(bool)
    return mask if window.emg is None else mask & np.isfinite(window.emg).any(axis=1)


def _fit_muscles(
    features: np.ndarray, prediction: np.ndarray, emg: np.ndarray, bin_size_s: float, kept: Calibration | None
) -> tuple[Readout, np.ndarray]:
    """Fit each muscle on the bins where it is known. One with too few keeps its readout, or gives zero."""
    muscles = emg.shape[1]
    zeros = np.zeros(muscles, np.float32)
    blank = Readout(zeros, np.zeros((features.shape[1], muscles), np.float32), zeros, zeros, zeros)
    parts = {name: part.copy() for name, part in vars(kept.readout if kept else blank).items()}
    unseen = np.full(emg.shape, np.nan)
    known = np.isfinite(emg)
    alike: dict[bytes, list[int]] = {}
    for muscle in np.flatnonzero(known.sum(axis=0) >= MIN_BINS_PER_MUSCLE).tolist():
        alike.setdefault(known[:, muscle].tobytes(), []).append(muscle)
    if len(alike) * features.shape[1] ** 3 > MAX_FIT_WORK:
        raise LimitError(
            "With this many units, the muscles must miss the same bins: leave those out with mask."
        )
    for group in alike.values():
        bins = known[:, group[0]]
        cells = np.ix_(bins, group)
        readout, unseen[cells] = fit_readout(features[bins], prediction[cells], emg[cells], bin_size_s)
        for name, part in vars(readout).items():
            parts[name][..., group] = part
    return Readout(**parts), unseen
