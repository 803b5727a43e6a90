"""Faults that one connectome shows by itself, with no training data to compare it with."""

from functools import cache

import numpy as np

from cortexserve.atlas import SCHAEFER, Atlas, to_matrices, to_vectors
from cortexserve.cohort import Cohort
from cortexserve.connectomes import orders
from cortexserve.connectomes.conventions import MOST_MISSING
from cortexserve.connectomes.values import VALUE_FLAGS, value_flag
from cortexserve.wire.flags import severity
from models.connectome.fitting.splits import slices
from models.connectome.qc.reference import unit_rows

# In mm: the usual limit for censoring a single volume, here exceeded on average.
HIGH_MOTION = 0.5
# In time points. Chance moves an edge by at least 1 / √(points − 3): by 0.1 in a short scan, and in one that
# is too short by 0.2, which is as much as people differ.
SHORT_SCAN, TOO_SHORT = 100, 30
# Real connectomes correlate with the atlas's geometry at about 0.5, shuffled ones at 0 ± 0.015.
LEAST_STRUCTURE = 0.1
# As shares of the subject's median parcel.
NO_LINKS, WEAK_TIES, UNLIKE_ANY_PARCEL = 0.25, 0.55, 0.39
NEIGHBOURS, GEOMETRY_WEIGHT = 8, 0.2  # The weight lets the three parts of a parcel's ties vary about equally.
FEWEST_FOR_PATTERN, MOST_FOR_PATTERN = 10, 200

# A scan's flags, those of reading first, and a mask of the parcels behind each parcel flag.
Screened = tuple[list[str], dict[str, np.ndarray]]


def usable(cohort: Cohort, atlas: Atlas | None = None) -> np.ndarray:
    """A mask of the scans that are not broken. Only they may enter a fit, offset, cluster or accuracy."""
    return np.array([severity(flags) != "broken" for flags in screened_flags(cohort, atlas)], bool)


def screened_flags(cohort: Cohort, atlas: Atlas | None = None) -> list[list[str]]:
    """Each scan's flags that need no model."""
    atlas = atlas or cohort.atlas
    pattern = shared_pattern(cohort.vectors, atlas)
    return [flags for rows in slices(len(cohort)) for flags, _ in screen(cohort.take(rows), atlas, pattern)]


def screen(cohort: Cohort, atlas: Atlas, pattern: np.ndarray | None) -> list[Screened]:
    """`pattern` stands in for the geometry of an atlas that has none: see `shuffled`."""
    vectors, lengths = cohort.vectors, cohort.n_timepoints
    absent, flat = gaps(vectors)
    unknown = np.isnan(vectors)
    # A cohort that was built by hand has not been through the reader.
    values = np.array([value_flag(vector) or "" for vector in vectors])
    constant = values == "constant_edges"
    flat &= ~constant[:, None]
    lost = (unknown | to_vectors(flat[:, :, None] | flat[:, None])).mean(axis=1)
    raised = {
        **{flag: values == flag for flag in VALUE_FLAGS},
        "too_many_missing": lost > MOST_MISSING,
        "missing_edges": (unknown & ~to_vectors(absent[:, :, None] | absent[:, None])).any(axis=1),
        "shuffled_edges": shuffled(vectors, atlas, pattern) & ~constant,
        "high_motion": cohort.mean_fd > HIGH_MOTION,
        "short_scan": (lengths >= TOO_SHORT) & (lengths < SHORT_SCAN),
        "too_short": (lengths > 0) & (lengths < TOO_SHORT),
    }
    found = []
    for row, given in enumerate(cohort.flags):
        masks = {"missing_parcel": absent[row], "flat_parcel": flat[row]}
        if "flat_parcel" in given and "missing_parcel" not in given:  # the reader has blanked them already
            masks["flat_parcel"] = masks.pop("missing_parcel") | flat[row]
        parcels = {flag: mask for flag, mask in masks.items() if mask.any()}
        flags = [*given, *parcels, *(flag for flag, scans in raised.items() if scans[row])]
        found.append((list(dict.fromkeys(flags)), parcels))
    return found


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
    scans = _standardised(vectors[some_rows(vectors, MOST_FOR_PATTERN)])
    total = scans.sum(axis=0)
    with_others = (scans * unit_rows(total - scans)).sum(axis=1)
    return total if is_telling(float(np.median(with_others)), atlas) else None


def some_rows(vectors: np.ndarray, most: int) -> np.ndarray:
    """Chosen by their values, so that the order of the scans does not matter."""
    return np.argsort(np.nan_to_num(vectors[:, 0]), kind="stable")[:: -(-len(vectors) // most)]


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
