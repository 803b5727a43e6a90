"""Telling a Schaefer-100 vector's edge order from the brain's geometry.

Parcels that share a network, lie close together or mirror each other are the most strongly connected. So a
connectome correlates with a template made of those facts only when both are walked in the same order.
"""

from functools import cache

import numpy as np

from cortexserve.atlas import schaefer100, schaefer_table, to_matrices, to_vectors

ORDERS = ("upper", "lower", "upper-17", "lower-17")
UNKNOWN, AMBIGUOUS = -1, -2

# Real connectomes score about 0.5 in their own order, half of that on the next template, and 0 when shuffled.
WEAKEST_FIT = 0.12
STRONG_FIT = 0.35
LEAD = 0.08


def _seventeen() -> np.ndarray:
    """The parcel of `schaefer100()` at each place of the 17-network order."""
    return np.argsort([int(row["index_17"]) for row in schaefer_table()])


def _walks(matrix: np.ndarray, parcels: np.ndarray) -> list[np.ndarray]:
    """The upper and the lower triangle of `matrix`, once its parcels stand in the order given."""
    moved = matrix[np.ix_(parcels, parcels)]
    return [to_vectors(moved), moved[np.tril_indices(len(moved), -1)]]


@cache
def to_standard(n_parcels: int, order: int) -> np.ndarray:
    """The indices that put a vector in `ORDERS[order]` into the cohort's order."""
    parcels = _seventeen() if order >= 2 else np.arange(n_parcels)
    numbers = to_matrices(np.arange(n_parcels * (n_parcels - 1) // 2))
    return np.argsort(_walks(numbers, parcels)[order % 2])


@cache
def _templates() -> np.ndarray:
    """Edges × templates, each standardised: the four `ORDERS`, then mistakes that partly resemble them."""
    atlas = schaefer100()
    assert atlas.centroids is not None
    mirrored = np.column_stack([np.abs(atlas.centroids[:, 0]), atlas.centroids[:, 1:]])
    networks = np.array(atlas.networks)
    template = (networks[:, None] == networks) - np.log1p(
        np.linalg.norm(mirrored[:, None] - mirrored, axis=-1)
    )
    seven, seventeen = np.arange(100), _seventeen()
    numbers_sorted_as_text = np.argsort((seven + 1).astype(str))
    mistakes = [np.roll(seven, 50), np.roll(seventeen, 50), np.argsort(atlas.parcels), numbers_sorted_as_text]
    walks = np.array([walk for order in (seven, seventeen, *mistakes) for walk in _walks(template, order)])
    return np.ascontiguousarray((walks - walks[0].mean()).T / walks[0].std(), np.float32)


def fit_scores(vectors: np.ndarray) -> np.ndarray:
    """Subjects × templates: Pearson's r over the edges that are neither missing nor zero."""
    templates = _templates()
    present = np.abs(vectors) > 0
    counts = np.full((len(vectors), 1), vectors.shape[1], np.float32)
    template_spread = np.full((len(vectors), templates.shape[1]), vectors.shape[1], np.float32)
    gappy = np.flatnonzero(~present.all(axis=1))
    if len(gappy):
        vectors = np.where(present, vectors, 0)
        weights = present[gappy].astype(np.float32)
        counts[gappy] = np.maximum(weights.sum(axis=1, keepdims=True), 1)
        template_spread[gappy] = weights @ templates**2 - (weights @ templates) ** 2 / counts[gappy]
    centred = vectors - vectors.sum(axis=1, keepdims=True) / counts
    centred[gappy] *= present[gappy]
    spread = np.einsum("se,se->s", centred, centred)[:, None] * template_spread
    return centred @ templates / np.sqrt(np.maximum(spread, 1e-6))


def best_orders(scores: np.ndarray) -> np.ndarray:
    """For each subject, its index in `ORDERS`, or UNKNOWN, or AMBIGUOUS where two orders both fit well."""
    rival, best = np.sort(scores, axis=1)[:, -2:].T
    orders = scores.argmax(axis=1)
    fits = (orders < len(ORDERS)) & (best >= WEAKEST_FIT)
    unclear = np.where(fits & (rival >= STRONG_FIT), AMBIGUOUS, UNKNOWN)
    return np.where(fits & (best - rival >= LEAD), orders, unclear)


def supports(scores: np.ndarray, order: int) -> bool:
    """Whether one subject's scores agree with an order that the user or the parcel names gave."""
    return bool(scores[order] >= max(WEAKEST_FIT, scores.max() - LEAD))
