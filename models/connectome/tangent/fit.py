"""Fitting `tangent` to a cohort, with or without labels."""

import numpy as np

from cortexserve.atlas import atlas_for, parcel_count
from cortexserve.cohort import Cohort
from cortexserve.errors import InputError
from models.connectome.base import Arrays
from models.connectome.fitting import offsets as site_offsets
from models.connectome.fitting.components import MOST_SUBJECTS, principal_components
from models.connectome.fitting.ridge import fit_score
from models.connectome.fitting.splits import count_subjects, fold_numbers, rarer_label_count, slices
from models.connectome.networks import fill_edges
from models.connectome.qc import fit_recognition, prepare
from models.connectome.qc.reference import fit_reference
from models.connectome.qc.review import fit_review
from models.connectome.tangent.model import TangentModel
from models.connectome.tangent.space import mean_matrix

WIDTH = 256
FEWEST_SUBJECTS, FEWEST_PER_LABEL = 6, 3
SUBJECTS_FOR_MEAN, SUBJECTS_FOR_REFERENCE, MOST_FOR_REFERENCE = 200, 100, 1000


def fit_tangent(cohort: Cohort, offsets: str = "all", seed: int = 0, width: int = WIDTH) -> TangentModel:
    """Fit everything on `cohort`. It has a score if each diagnosis has at least three subjects.

    `offsets` says whom site offsets are estimated from; `check_offsets` tells whether that is sound.
    """
    if count_subjects(cohort) < FEWEST_SUBJECTS:
        raise InputError(
            f"tangent needs at least {FEWEST_SUBJECTS} different subjects. Add more, or use networks.",
            "too_few_subjects",
        )
    atlas, mean = atlas_for(parcel_count(cohort.vectors.shape[1])), mean_edges(cohort.vectors)
    scored = rarer_label_count(cohort) >= FEWEST_PER_LABEL
    random = np.random.default_rng(seed)
    sample = cohort.vectors[random.permutation(len(cohort))[:SUBJECTS_FOR_MEAN]]
    matrix = mean_matrix(fill_edges(sample, mean, atlas)) if scored else None
    untrained = TangentModel(atlas, np.tile(mean, (1 + scored, 1)), np.empty((0, atlas.n_edges)), matrix)
    features, missing = prepare(untrained, cohort.vectors)

    folds = fold_numbers(cohort, seed=seed)
    reference = _held_out_reference(features[:, :1], missing, cohort, folds, offsets, width, mean)
    some = random.permutation(len(cohort))[:MOST_SUBJECTS]
    raw_edges = features[some, 0]
    sites = site_offsets.fit_offsets(features, cohort, offsets)
    site_offsets.remove_offsets(features, cohort.sites, sites)
    reference |= control_centre(features, cohort.labels)
    centre = site_offsets.mean_of(features, np.arange(len(cohort)))
    features -= centre
    weights = (
        fit_score(features[:, 1], cohort.labels, folds, site_groups(cohort, offsets)) if scored else None
    )
    components = principal_components(features[some, 0], width)
    reference |= fit_review(raw_edges, cohort.n_timepoints[some], components)
    model = TangentModel(atlas, centre, components, matrix, weights)
    model.sites, model.reference = sites, reference
    reference |= fit_recognition(model, cohort)
    return model


def mean_edges(vectors: np.ndarray) -> np.ndarray:
    """Each edge's mean where it was measured. An edge missing in everyone gets the mean of all edges."""
    totals = sum(np.nansum(vectors[rows], axis=0, dtype=float) for rows in slices(len(vectors)))
    counts = sum((~np.isnan(vectors[rows])).sum(axis=0) for rows in slices(len(vectors)))
    overall = np.sum(totals) / max(1, np.sum(counts))
    return np.where(counts, totals / np.maximum(counts, 1), overall).astype(np.float32)


def control_centre(harmonised: np.ndarray, labels: np.ndarray) -> Arrays:
    """The QC reference's entry for where a new site's reference group belongs.

    It is shrunk, since the score was fitted to these controls and sets them further apart than new ones.
    """
    controls, centre = np.flatnonzero(labels == 0), harmonised.mean(axis=0)
    if len(controls) < FEWEST_PER_LABEL:
        return {}
    difference, share = site_offsets.shrinkage(harmonised, controls, centre, len(labels))
    return {"controls": centre + share * difference}


def site_groups(cohort: Cohort, offsets: str) -> np.ndarray:
    """A number for each site whose mean leaves the features, and 0 for everyone else."""
    groups = np.zeros(len(cohort), int)
    for number, rows in enumerate(site_offsets.site_rows(cohort.sites).values(), 1):
        if offsets == "all" and len(rows) >= site_offsets.FEWEST_FOR_OFFSET:
            groups[rows] = number
    return groups


def _held_out_reference(
    edges: np.ndarray,
    missing: np.ndarray,
    cohort: Cohort,
    folds: np.ndarray,
    offsets: str,
    width: int,
    mean: np.ndarray,
) -> Arrays:
    """Refit offsets and components without a fold and measure it, until enough subjects are measured."""
    random = np.random.default_rng(0)
    measured, residuals = np.empty(0, int), []
    for fold in range(folds.max() + 1):
        fitted = random.permutation(np.flatnonzero(folds != fold))[:MOST_SUBJECTS]
        held = random.permutation(np.flatnonzero(folds == fold))[:MOST_FOR_REFERENCE]
        training, unseen, part = edges[fitted], edges[held], cohort.take(fitted)
        sites = site_offsets.fit_offsets(training, part, offsets)
        site_offsets.remove_offsets(training, part.sites, sites)
        site_offsets.remove_offsets(unseen, [cohort.sites[row] for row in held], sites)
        centre = training[:, 0].mean(axis=0)
        components = principal_components(training[:, 0] - centre, width)
        deviations = unseen[:, 0] - centre
        residuals.append(np.where(missing[held], np.nan, deviations - deviations @ components.T @ components))
        measured = np.append(measured, held)
        if len(measured) >= SUBJECTS_FOR_REFERENCE:
            break
    return fit_reference(mean, edges[measured, 0], np.vstack(residuals), cohort.n_timepoints[measured])
