"""Telling Pearson's correlations from other numbers, by what every correlation matrix has in common."""

import numpy as np

from cortexserve.atlas import parcel_count, to_matrices

VALUE_FLAGS = ("constant_edges", "thresholded", "partial_correlation", "scaled_values")
FEWEST_PARCELS = 30  # Among fewer, true correlations can have any spectrum.
# Partial correlations are twice the identity less a positive definite matrix, so no eigenvalue passes 2.
# The largest of a real connectome of 100 parcels is 10 or more.
LARGEST_PARTIAL = 2.15
# Real connectomes stop being positive definite before their z is stretched by 1.5.
STRETCH = 1.8
LARGEST_USUAL_Z = 2.5  # In 1,270 real connectomes, 99% of the edges stay below 1.9.


def value_flag(vector: np.ndarray) -> str | None:
    """Which of `VALUE_FLAGS` one scan's edges earn, if any. They are Fisher z, with NaN for a missing one."""
    edges, count = vector, parcel_count(len(vector))
    matrix = to_matrices(np.asarray(vector, np.float32))
    if not (np.abs(vector) > 0).all():  # Blank parcels have flags of their own.
        filled = (np.abs(matrix) > 0).any(axis=1)
        matrix, count = matrix[filled][:, filled], int(filled.sum())
        edges = matrix[np.triu_indices(count, 1)]
        edges = edges[~np.isnan(edges)]
        if count < 3:
            return "constant_edges" if count == 0 else "thresholded"
        matrix[np.isnan(matrix)] = edges.mean()
    if np.ptp(edges) < 1e-6:
        return "constant_edges"
    if _is_thresholded(edges):
        return "thresholded"
    return _spectrum_flag(matrix, edges) if count >= FEWEST_PARCELS else None


def _is_thresholded(edges: np.ndarray) -> bool:
    """Whether zeros, or a lack of negative edges, break the smooth run of the values through zero."""
    sizes = np.abs(edges)
    zeros = len(edges) - np.count_nonzero(edges)
    if zeros > max(4, 0.002 * len(edges)):
        # Rounding makes zeros too, but then as many edges have the smallest step.
        step = sizes[sizes > 0].min()
        return bool(step > 0.11 or zeros > 3 * ((sizes < 1.01 * step).sum() - zeros))
    return bool(edges.min() >= 0 and (sizes < 0.05 * sizes.mean()).sum() > max(20, 0.01 * len(edges)))


def _spectrum_flag(z: np.ndarray, edges: np.ndarray) -> str | None:
    if np.count_nonzero(np.abs(edges) > LARGEST_USUAL_Z) > 0.01 * len(edges):
        return "scaled_values"
    r = np.tanh(z)
    # The mean row sum is a lower bound on the largest eigenvalue, and mostly settles it.
    if 1 + r.sum() / len(r) < LARGEST_PARTIAL and _is_definite(-r, LARGEST_PARTIAL - 1):
        return "scaled_values" if _is_definite(r, 0.25) else "partial_correlation"
    if _is_definite(r, 1.25):
        # A corner of the matrix mostly settles this, in a fraction of the time.
        can_stretch = all(_is_definite(np.tanh(STRETCH * z[:end, :end]), 1) for end in (FEWEST_PARCELS, None))
        return "scaled_values" if can_stretch else None
    # Harmonising, or a broken parcel, makes some eigenvalues negative. Too large a scale makes half of them.
    eigenvalues = 1 + np.linalg.eigvalsh(r)
    return (
        "scaled_values" if (eigenvalues < 0).mean() >= 0.45 and (eigenvalues < -0.1).mean() >= 0.1 else None
    )


def _is_definite(matrix: np.ndarray, diagonal: float) -> bool:
    matrix = matrix.astype(float)
    np.fill_diagonal(matrix, diagonal)
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return False
    return True
