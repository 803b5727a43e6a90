"""Adding bins to a readout, as recursive least squares does: it moves only where the new bins give cause."""

from dataclasses import replace

import numpy as np

from models.emg.decoder import Calibration, Evidence, Readout
from models.emg.levels import levels
from models.emg.scores import moments

# The features' spread is kept along this many axes, and as one figure for the rest.
AXES = 48
# What is known counts for half after this much more feedback.
HALF_LIFE_S = 120.0
# An electrode's gain and offset wander faster than the units' tuning, so the old ones are worth only so many
# seconds of feedback.
GAIN_S = 30.0
# A minute's cross-validation holds the weights far tighter than a running decoder needs.
FOLLOWING_PENALTY = 0.1
# The ridge's penalty, in the unit of `ridge.PRIOR_SECONDS`, for a readout that came with none.
USUAL_PRIOR_S = 3.0


def summarise(features: np.ndarray, emg: np.ndarray, penalty: float, error: np.ndarray) -> Evidence:
    """Of the bins that a readout was fitted on. `emg` may miss values."""
    mean = features.mean(axis=0, dtype=float)
    axes, spare = _main_axes(*_spectrum((features - mean) / np.sqrt(len(features))))
    _, emg_mean, emg_variance = moments(emg)
    return _evidence(len(features), penalty, spare, mean, axes, emg_mean, emg_variance, error)


def presume(features: np.ndarray, output: np.ndarray, bins: int, bin_size_s: float) -> Evidence:
    """For a readout that has no evidence of its own: as if it had been fitted on `bins` bins like these."""
    spread = float(features.var(axis=0).sum()) + 1e-12
    own = summarise(features, output, USUAL_PRIOR_S / bin_size_s * spread, output.var(axis=0) / 2)
    # A few bins miss directions that the readout's own bins had, so half the spread is laid over all.
    spare = own.spare + spread / features.shape[1] / 2
    return replace(own, bins=bins, spare=spare)


def add_bins(
    calibration: Calibration, features: np.ndarray, prediction: np.ndarray, emg: np.ndarray, follow: bool
) -> Calibration:
    """The calibration, with these bins joined to its evidence. A muscle without EMG stays as it is.

    To `follow` is to let old bins fade, and each muscle's gain and offset move quickly.
    """
    old, readout, bins = calibration.evidence, calibration.readout, len(features)
    assert old
    seconds = bins * calibration.layout.bin_size_s
    known, weight = np.isfinite(emg), old.bins * (0.5 ** (seconds / HALF_LIFE_S) if follow else 1)
    counts, emg_mean, emg_variance = moments(emg)
    error = moments((emg - readout(features, prediction)) ** 2)[1]
    if follow:
        readout = _regained(readout, old, features, prediction, emg, GAIN_S / seconds * bins)

    own_mean = features.mean(axis=0, dtype=float)
    total = weight + bins
    mean = old.mean + (own_mean - old.mean) * bins / total
    between = (own_mean - old.mean) * np.sqrt(weight * bins / total)
    variances, axes = _spectrum(np.vstack([np.sqrt(weight) * old.axes, features - own_mean, between]))
    unlimited = replace(readout, low=readout.low - np.inf, high=readout.high + np.inf)
    residual = np.where(known, emg - unlimited(features, prediction), 0)
    pull = (features - mean).T @ residual
    penalty = old.penalty * (FOLLOWING_PENALTY if follow else 1) + weight * old.spare
    change = (pull - axes.T @ ((variances / (variances + penalty))[:, None] * (axes @ pull))) / penalty

    seen = counts > 0
    _, low, high = levels(np.where(seen, emg, readout.low))
    readout = Readout(
        readout.scale,
        readout.weights + change,
        readout.bias + residual.sum(axis=0) / total - mean @ change,
        np.minimum(readout.low, low),
        np.maximum(readout.high, high),
    )
    share, step = counts / (weight + counts), emg_mean - old.emg_mean
    main, spare = _main_axes(variances / total, axes)
    evidence = _evidence(
        total,
        old.penalty,
        spare + old.spare * weight / total,
        mean,
        main,
        old.emg_mean + share * step,
        (1 - share) * (old.emg_variance + share * step**2) + share * emg_variance,
        old.error + share * (error - old.error),
    )
    return replace(calibration, readout=readout, evidence=evidence)


def _regained(
    readout: Readout,
    old: Evidence,
    features: np.ndarray,
    prediction: np.ndarray,
    emg: np.ndarray,
    prior: float,
) -> Readout:
    """With each muscle's gain and offset moved towards these bins', against `prior` bins of the old ones."""
    output, known = readout(features, prediction), np.isfinite(emg)
    centred, residual = np.where(known, output - old.emg_mean, 0), np.where(known, emg - output, 0)
    count, sums = known.sum(axis=0) + prior, centred.sum(axis=0)
    squares = (centred**2).sum(axis=0) + prior * old.emg_variance - sums**2 / count
    pull = (centred * residual).sum(axis=0) - sums * residual.sum(axis=0) / count
    rise = np.divide(pull, squares, out=np.zeros_like(pull), where=squares > 0)
    offset = (residual.sum(axis=0) - rise * sums) / count - rise * old.emg_mean
    gain = 1 + rise
    parts = readout.scale * gain, readout.weights * gain, readout.bias * gain + offset
    return Readout(*parts, readout.low, readout.high)


def _spectrum(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues of rowsᵀ rows, largest first, and its eigenvectors as rows."""
    if len(rows) >= rows.shape[1]:
        variances, axes = np.linalg.eigh(rows.T @ rows)
        return np.maximum(variances[::-1], 0), axes.T[::-1]
    variances, mixes = np.linalg.eigh(rows @ rows.T)
    real = np.flatnonzero(variances > 1e-10 * variances[-1] + 1e-30)[::-1]
    return variances[real], mixes.T[real] @ rows / np.sqrt(variances[real])[:, None]


def _main_axes(variances: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, float]:
    spare = float(variances[AXES:].sum()) / max(1, axes.shape[1] - AXES)
    return np.sqrt(np.maximum(variances[:AXES] - spare, 0))[:, None] * axes[:AXES], spare


def _evidence(bins: float, penalty: float, spare: float, *arrays: np.ndarray) -> Evidence:
    return Evidence(float(bins), float(penalty), float(spare), *(part.astype(np.float32) for part in arrays))
