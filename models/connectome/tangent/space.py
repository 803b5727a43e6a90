"""Correlation matrices as points of the tangent space at a reference matrix."""

from collections.abc import Callable

import numpy as np
import torch

from cortexserve.atlas import to_matrices, to_vectors
from models.connectome.fitting.splits import slices

# Short or filtered scans give singular matrices, whose logarithm does not exist without shrinkage.
SHRINKAGE = 0.2
SMALLEST_EIGENVALUE = 0.02
REPAIR_ROUNDS = 25


def map_eigenvalues(matrices: np.ndarray, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    # NumPy would work in float64, and take three times as long.
    values, vectors = (part.numpy() for part in torch.linalg.eigh(torch.tensor(matrices)))
    return (vectors * function(values)[..., None, :]) @ vectors.swapaxes(-1, -2)


def shrunk_correlations(edges: np.ndarray, shrinkage: float) -> np.ndarray:
    """Fisher z (subjects, edges) to (subjects, parcels, parcels), shrunk toward the identity."""
    return to_matrices((1 - shrinkage) * np.tanh(edges), diagonal=1)


def mean_matrix(edges: np.ndarray, shrinkage: float = SHRINKAGE) -> np.ndarray:
    """The log-Euclidean mean of the subjects' shrunk correlations."""
    parts = (shrunk_correlations(edges[rows], shrinkage) for rows in slices(len(edges)))
    total = np.sum([map_eigenvalues(part, _logarithm).sum(axis=0) for part in parts], axis=0)
    return map_eigenvalues(total / len(edges), np.exp)


def to_tangent(
    edges: np.ndarray,
    missing: np.ndarray,
    mean: np.ndarray,
    whitener: np.ndarray | None,
    shrinkage: float = SHRINKAGE,
) -> np.ndarray:
    """The upper triangle of log(W C W), where the `whitener` W is the inverse square root of `mean`, if any.

    `missing` (subjects, edges) marks the edges that hold only a first guess.
    """
    matrices = shrunk_correlations(edges, shrinkage)
    for row in np.flatnonzero(missing.any(axis=1)):
        matrices[row] = _complete(matrices[row], to_matrices(missing[row], diagonal=True), mean)
    whitened = matrices if whitener is None else whitener @ matrices @ whitener
    return to_vectors(map_eigenvalues(whitened, _logarithm))


def _logarithm(values: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(values, SMALLEST_EIGENVALUE))


def _complete(matrix: np.ndarray, missing: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Make a matrix with guessed edges positive definite, and keep the edges that were measured.

    An absent parcel depends on the others as it does in `mean`, so it adds nothing of its own to the
    tangent vector. Mean edges in its place would contradict the measured ones and dominate that vector.
    """
    present = ~missing.all(axis=1)
    block = np.ix_(present, present)
    seen, guessed = matrix[block], missing[block] & ~np.eye(present.sum(), dtype=bool)
    for _ in range(REPAIR_ROUNDS if guessed.any() else 0):
        shortfall = map_eigenvalues(seen, lambda values: np.maximum(SHRINKAGE - values, 0))[guessed]
        seen[guessed] += 1.8 * shortfall  # alternating projections, over-relaxed to converge sooner
        if np.abs(shortfall).max() < 0.003:
            break
    regression = np.linalg.solve(mean[block], mean[present]).T
    return mean + regression @ (seen - mean[block]) @ regression.T
