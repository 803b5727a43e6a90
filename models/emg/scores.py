"""R² as FALCON defines it, with missing EMG left out."""

import numpy as np


def _sums_of_squares(truth: np.ndarray, estimate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    known = np.isfinite(truth) & np.isfinite(estimate)
    truth = np.where(known, truth, 0).astype(float)
    mean = truth.sum(axis=0) / np.maximum(known.sum(axis=0), 1)
    return ((truth - estimate) ** 2).sum(axis=0, where=known), ((truth - mean) ** 2).sum(axis=0, where=known)


def r2(truth: np.ndarray, estimate: np.ndarray) -> float | None:
    """Variance-weighted R² of (bins, muscles) arrays, or None if no muscle varies."""
    error, total = _sums_of_squares(truth, estimate)
    return float(1 - error[total > 0].sum() / total.sum()) if total.any() else None


def r2_per_muscle(truth: np.ndarray, estimate: np.ndarray) -> list[float | None]:
    """Each muscle's R², or None where it is constant or missing."""
    pairs = zip(*_sums_of_squares(truth, estimate), strict=True)
    return [float(1 - error / total) if total else None for error, total in pairs]
