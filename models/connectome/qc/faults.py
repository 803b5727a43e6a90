"""Faults that one connectome shows by itself, with no training data to compare it with."""

from functools import cache

import numpy as np

from cortexserve.atlas import SCHAEFER, Atlas, to_matrices, to_vectors
from cortexserve.connectomes import orders
from cortexserve.connectomes.conventions import MOST_MISSING
from models.connectome.qc.reference import unit_rows

# Real connectomes correlate with the atlas's geometry at about 0.5, shuffled ones at 0 ± 0.015.
LEAST_STRUCTURE = 0.1
# As shares of the subject's median parcel.
NO_LINKS, WEAK_TIES, UNLIKE_ANY_PARCEL = 0.25, 0.55, 0.39
NEIGHBOURS, GEOMETRY_WEIGHT = 8, 0.2  # The weight lets the three parts of a parcel's ties vary about equally.
FEWEST_FOR_PATTERN, MOST_FOR_PATTERN = 10, 200


def gaps(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Masks (subjects, parcels) of the parcels with no edge, and of those whose edges are all equal."""
    matrices = to_matrices(vectors, np.nan)
    highest, lowest = np.fmax.reduce(matrices, axis=2), np.fmin.reduce(matrices, axis=2)
    return np.isnan(highest), highest - lowest < 1e-6


def without_flat_parcels(vectors: np.ndarray) -> np.ndarray:
    """A float32 copy in which flat parcels are missing, except in a subject with too many to fill in."""
    flat = gaps(vectors)[1]
    unknown = np.isnan(vectors) | to_vectors(flat[:, :, None] | flat[:, None])
    fillable = unknown.mean(axis=1, keepdims=True) <= MOST_MISSING
    return np.where(unknown & fillable, np.nan, vectors).astype(np.float32)


def shuffled(vectors: np.ndarray, atlas: Atlas, pattern: np.ndarray | None) -> np.ndarray:
    """Whose edges follow neither the atlas's geometry nor, for an atlas without one, a mean `pattern`."""
    if atlas.name == SCHAEFER:
        return orders.fit_scores(vectors)[:, 0] < LEAST_STRUCTURE
    if pattern is None:
        return np.zeros(len(vectors), bool)
    return _standardised(vectors) @ unit_rows(pattern) < _chance(atlas)


def is_telling(likeness: float, atlas: Atlas) -> bool:
    """Whether scans that usually correlate with a pattern at `likeness` stand clear of shuffled ones."""
    return likeness > 3 * _chance(atlas)


def shared_pattern(vectors: np.ndarray, atlas: Atlas) -> np.ndarray | None:
    """A cohort's own pattern for `shuffled`, if it needs one and most of its scans share one."""
    if atlas.name == SCHAEFER or len(vectors) < FEWEST_FOR_PATTERN:
        return None
    rows = np.argsort(np.nan_to_num(vectors[:, 0]), kind="stable")[:: -(-len(vectors) // MOST_FOR_PATTERN)]
    scans = _standardised(vectors[rows])
    total = scans.sum(axis=0)
    with_others = (scans * unit_rows(total - scans)).sum(axis=1)
    return total if is_telling(float(np.median(with_others)), atlas) else None


def _chance(atlas: Atlas) -> float:
    return max(LEAST_STRUCTURE, 3 / atlas.n_edges**0.5)


def _standardised(vectors: np.ndarray) -> np.ndarray:
    """`unit_rows`, with each missing edge at its scan's mean."""
    known = ~np.isnan(vectors)
    level = np.nansum(vectors, axis=1, keepdims=True) / np.maximum(known.sum(axis=1, keepdims=True), 1)
    return unit_rows(np.where(known, vectors, level))


def strongest_links(matrices: np.ndarray) -> np.ndarray:
    """The mean of each parcel's three strongest edges."""
    return np.sort(matrices, axis=2)[:, :, -3:].mean(axis=2)


def noise_parcels(edges: np.ndarray, atlas: Atlas) -> np.ndarray:
    """A mask (subjects, parcels) of those tied to no other, or whose edges resemble no other's.

    Both are judged against the subject's own median parcel. The orbitofrontal parcels and the temporal poles
    often have links as weak as those of noise. But their strongest go to their neighbours, and their edges
    fall off with distance, so a parcel's ties add up all three.
    """
    matrices, own = to_matrices(edges), np.eye(atlas.n_parcels, dtype=bool)
    strongest, profiles = strongest_links(matrices), _profiles(matrices)
    typical = np.maximum(np.median(strongest, axis=1, keepdims=True), 1e-6)
    cut_off = strongest < NO_LINKS * typical
    if atlas.centroids is not None and atlas.n_parcels > NEIGHBOURS:
        neighbours, expected = _geometry(atlas)
        near = strongest_links(np.take_along_axis(matrices, neighbours[None], axis=2))
        ties = (strongest + near) / typical + GEOMETRY_WEIGHT * (profiles * expected).sum(axis=2)
        cut_off |= (ties < WEAK_TIES) & (strongest < WEAK_TIES * typical)
    likeness = np.where(own, 0, profiles @ profiles.swapaxes(1, 2)).max(axis=2)
    return cut_off | (likeness < UNLIKE_ANY_PARCEL * np.median(likeness, axis=1, keepdims=True))


def _profiles(matrices: np.ndarray) -> np.ndarray:
    """Each parcel's edges as `unit_rows`, from matrices with a zero diagonal."""
    own = np.eye(matrices.shape[-1], dtype=bool)
    return unit_rows(np.where(own, matrices.sum(axis=-1, keepdims=True) / (len(own) - 1), matrices))


@cache
def _geometry(atlas: Atlas) -> tuple[np.ndarray, np.ndarray]:
    """Each parcel's nearest, with the hemispheres laid over each other, and its expected profile."""
    places, networks = np.array(atlas.centroids), np.array(atlas.networks)
    places[:, 0] = np.abs(places[:, 0])
    distances = np.linalg.norm(places[:, None] - places, axis=2)
    expected = to_matrices(to_vectors((networks[:, None] == networks) - np.log1p(distances)))
    return np.argsort(distances, axis=1)[:, 1 : NEIGHBOURS + 1], _profiles(expected).astype(np.float32)
