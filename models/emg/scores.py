"""Statistics of columns that may miss values, and R² as FALCON defines it."""

import numpy as np


def moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's count, mean and variance, without its NaN. They are zero for a column of NaN alone."""
    known = np.isfinite(values)
    counts = known.sum(axis=0)
    mean = values.sum(axis=0, dtype=float, where=known) / np.maximum(counts, 1)
    return counts, mean, ((values - mean) ** 2).sum(axis=0, where=known) / np.maximum(counts, 1)


def standard(values: np.ndarray) -> np.ndarray:
    """Each column's z-scores in float32, and zero for NaN."""
    _, mean, variance = moments(values)
    return np.nan_to_num((values - mean) / np.sqrt(np.where(variance > 0, variance, 1))).astype(np.float32)


def scores(error: np.ndarray, total: np.ndarray) -> tuple[float | None, list[float | None]]:
    """`r2` and `r2_per_muscle`, from each muscle's sums of squares."""
    each = [float(1 - part / whole) if whole else None for part, whole in zip(error, total, strict=True)]
    return float(1 - error[total > 0].sum() / total.sum()) if total.any() else None, each


def _sums_of_squares(truth: np.ndarray, estimate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    known = np.isfinite(truth) & np.isfinite(estimate)
    truth = np.where(known, truth, np.nan).astype(float)
    counts, _, variance = moments(truth)
    return ((truth - estimate) ** 2).sum(axis=0, where=known), counts * variance


def r2(truth: np.ndarray, estimate: np.ndarray) -> float | None:
    """Variance-weighted R² of (bins, muscles) arrays, or None if no muscle varies."""
    return scores(*_sums_of_squares(truth, estimate))[0]


def r2_per_muscle(truth: np.ndarray, estimate: np.ndarray) -> list[float | None]:
    """Each muscle's R², or None where it is constant or missing."""
    return scores(*_sums_of_squares(truth, estimate))[1]
