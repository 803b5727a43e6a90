"""The QC reference: what held-out training subjects measure, to turn a subject's measures into z-scores.

It is a dict of arrays. `middle` and `spread` have one value per measure; `slope` is that of the log error
on log scan length; `mean` is the mean connectome; `parcel_middle` and `parcel_spread` describe each parcel's
log error relative to the whole subject's; `controls`, if any were labelled, is their mean features.
likeness.py, digest.py and review.py add entries of their own.
"""

import numpy as np

from cortexserve.atlas import to_matrices
from models.connectome.base import Arrays

ERROR, ERROR_AT_LENGTH, GLOBAL_SIGNAL, PATTERN = range(4)
TYPICAL_LENGTH = 200
# A few subjects give a spread that is often far too small, so these count for five subjects more.
PRIOR_SPREAD, PRIOR_SUBJECTS = np.array([0.25, 0.25, 0.3, 0.1]), 5
# Sampling variance falls as 1 / length, and the rest of the error not at all. This is halfway.
PRIOR_SLOPE = -0.5


def errors(residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean squared errors by subject, and by subject and parcel, leaving out NaN: the missing edges."""
    seen = ~np.isnan(residuals)
    totals = to_matrices(np.square(np.where(seen, residuals, 0))).sum(axis=2, dtype=float)
    counts = to_matrices(seen).sum(axis=2)
    by_parcel = np.where(counts > 0, totals / np.maximum(counts, 1), np.nan)
    return totals.sum(axis=1) / np.maximum(counts.sum(axis=1), 1), by_parcel


def measures(reference: Arrays, edges: np.ndarray, error: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """(subjects, 4), from filled edges before any offset. ERROR_AT_LENGTH is NaN where the length is."""
    log_error = np.log(error + 1e-12)
    at_length = log_error - reference["slope"] * log_length(lengths)
    return np.column_stack([log_error, at_length, global_signal(edges), pattern(edges, reference["mean"])])


def global_signal(edges: np.ndarray) -> np.ndarray:
    """The mean r is the global signal's share of the variance, which regressing it out takes to zero."""
    return np.log(np.maximum(np.tanh(edges).mean(axis=-1), 0) + 0.01)


def pattern(edges: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Each scan's correlation with a mean connectome, in Fisher z."""
    return np.arctanh(0.999 * (unit_rows(edges) * unit_rows(mean)).sum(axis=-1))


def fit_reference(mean: np.ndarray, edges: np.ndarray, residuals: np.ndarray, lengths: np.ndarray) -> Arrays:
    """From subjects that the reconstruction was not fitted on, and the training subjects' `mean` edges."""
    error, by_parcel = errors(residuals)
    reference = {"mean": mean, "slope": np.array([length_slope(np.log(error + 1e-12), lengths)])}
    reference |= summarise(measures(reference, edges, error, lengths))
    middle, spread = robust(relative_errors(error, by_parcel), 0.3)
    return reference | {"parcel_middle": middle, "parcel_spread": spread}


def length_slope(values: np.ndarray, lengths: np.ndarray) -> float:
    """The slope of a log measure on log scan length. Where lengths hardly differ it is PRIOR_SLOPE."""
    x = log_length(lengths)
    known = ~np.isnan(x)
    if not known.any():
        return PRIOR_SLOPE
    x, y = x[known] - x[known].mean(), values[known]
    middle, spread = robust(y[:, None], PRIOR_SPREAD[0])
    y = np.clip(y, middle - 4 * spread, middle + 4 * spread)
    return float(np.clip((x @ y + 0.25 * PRIOR_SLOPE) / (x @ x + 0.25), -1, 0))


def summarise(measured: np.ndarray) -> Arrays:
    """`middle` and `spread` of a group's measures, and whether any of its scan lengths was known."""
    middle, spread = robust(measured, PRIOR_SPREAD)
    timed = ~np.isnan(measured[:, [ERROR_AT_LENGTH]]).all(axis=0)
    return {"middle": middle, "spread": spread, "timed": timed}


def error_z(group: Arrays, measured: np.ndarray) -> float:
    """One subject's error against a group's, allowing for scan length where that is possible."""
    z = (measured - group["middle"]) / group["spread"]
    timed = group["timed"][0] and not np.isnan(z[ERROR_AT_LENGTH])
    return float(z[ERROR_AT_LENGTH if timed else ERROR])


def relative_errors(error: np.ndarray, by_parcel: np.ndarray) -> np.ndarray:
    return np.log((by_parcel + 1e-12) / (error[:, None] + 1e-12))


def robust(values: np.ndarray, prior: float | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median and scaled median deviation, which faulty scans in the group do not move."""
    counts = (~np.isnan(values)).sum(axis=0)
    values = np.where(counts > 0, values, 0)
    middle = np.nanmedian(values, axis=0)
    spread = 1.4826 * np.nanmedian(np.abs(values - middle), axis=0)
    return middle, np.sqrt((counts * spread**2 + PRIOR_SUBJECTS * prior**2) / (counts + PRIOR_SUBJECTS))


def unit_rows(values: np.ndarray) -> np.ndarray:
    """Centred and of length 1 along the last axis, so that a dot product is Pearson's r."""
    centred = values - values.mean(axis=-1, keepdims=True)
    return centred / np.maximum(np.linalg.norm(centred, axis=-1, keepdims=True), 1e-6)


def log_length(lengths: np.ndarray) -> np.ndarray:
    return np.log(np.where(np.isfinite(lengths) & (lengths > 0), lengths, np.nan) / TYPICAL_LENGTH)
