"""Faults that one connectome shows by itself, with no training data to compare it with."""

from functools import cache

import numpy as np

from cortexserve.atlas import SCHAEFER, Atlas, to_matrices, to_vectors
from cortexserve.connectomes import orders
from cortexserve.connectomes.conventions import MOST_MISSING
from models.connectome.qc.reference import unit_rows

# Real connectomes correlate with the atlas's geometry at about 0.5, shuffled ones at 0 ± 0.015.
LEAST_STRUCTURE = 0.1
NO_LINKS, WEAK_LINKS, UNLIKE_ANY_PARCEL = 0.25, 0.42, 0.39  # as shares of the subject's median parcel
WEAK_NEIGHBOURS = 0.13  # in Fisher z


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


def shuffled(edges: np.ndarray, atlas: Atlas, mean: np.ndarray | None) -> np.ndarray:
    """Whose edges follow neither the atlas's geometry nor, for an atlas without one, the training `mean`."""
    if atlas.name == SCHAEFER:
        return orders.fit_scores(edges)[:, 0] < LEAST_STRUCTURE
    if mean is None:
        return np.zeros(len(edges), bool)
    return unit_rows(edges) @ unit_rows(mean) < max(LEAST_STRUCTURE, 3 / atlas.n_edges**0.5)


def strongest_links(matrices: np.ndarray) -> np.ndarray:
    """The mean of each parcel's three strongest edges."""
    return np.sort(matrices, axis=2)[:, :, -3:].mean(axis=2)


def noise_parcels(edges: np.ndarray, atlas: Atlas) -> np.ndarray:
    """A mask (subjects, parcels) of those tied to no other, or whose edges resemble no other's.

    Both are judged against the subject's own median parcel. Parcels with a weak signal, such as the
    orbitofrontal ones, still follow their neighbours; noise does not.
    """
    matrices, own = to_matrices(edges), np.eye(atlas.n_parcels, dtype=bool)
    strongest = strongest_links(matrices)
    typical = np.median(strongest, axis=1, keepdims=True)
    cut_off = strongest < NO_LINKS * typical
    if atlas.centroids is not None:
        to_neighbours = np.take_along_axis(matrices, _neighbours(atlas)[None], axis=2).mean(axis=2)
        cut_off |= (strongest < WEAK_LINKS * typical) & (to_neighbours < WEAK_NEIGHBOURS)
    profiles = unit_rows(np.where(own, matrices.sum(axis=2, keepdims=True) / (len(own) - 1), matrices))
    likeness = np.where(own, 0, profiles @ profiles.swapaxes(1, 2)).max(axis=2)
    return cut_off | (likeness < UNLIKE_ANY_PARCEL * np.median(likeness, axis=1, keepdims=True))


@cache
def _neighbours(atlas: Atlas) -> np.ndarray:
    """Each parcel's four nearest, with the hemispheres laid over each other."""
    places = np.array(atlas.centroids)
    places[:, 0] = np.abs(places[:, 0])
    return np.argsort(np.linalg.norm(places[:, None] - places, axis=2), axis=1)[:, 1:5]
