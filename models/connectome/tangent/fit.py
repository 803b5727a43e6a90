"""Fitting `tangent` to a cohort: the embedding and its QC reference, and then the score for a target."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from cortexserve.cohort import Cohort
from cortexserve.errors import InputError
from models.connectome.base import Arrays
from models.connectome.covariates import Term, code, terms_of
from models.connectome.fitting.components import MOST_SUBJECTS, principal_components
from models.connectome.fitting.offsets import fit_offsets, mean_of, remove_offsets, shrinkage
from models.connectome.fitting.sample import Sample
from models.connectome.fitting.score import Score, fit_adjustments, fit_score
from models.connectome.fitting.splits import count_subjects, fold_numbers, slices
from models.connectome.networks import fill_edges
from models.connectome.qc import prepare, usable
from models.connectome.qc.likeness import fit_recognition
from models.connectome.qc.reference import fit_reference
from models.connectome.qc.review import fit_review
from models.connectome.tangent.model import TangentModel
from models.connectome.tangent.space import mean_matrix
from models.connectome.target import AUTISM, Target

WIDTH = 256
FEWEST_SUBJECTS, FEWEST_PER_LABEL = 6, 3
SUBJECTS_FOR_MEAN, SUBJECTS_FOR_REFERENCE, MOST_MEASURED = 200, 100, 250


class Settings(NamedTuple):
    """`offsets` says whom site offsets are estimated from. They leave the effects of `terms` in place."""

    offsets: str = "all"
    seed: int = 0
    width: int = WIDTH
    terms: Sequence[Term] = ()


def fit_tangent(
    cohort: Cohort,
    offsets: str = "all",
    seed: int = 0,
    width: int = WIDTH,
    *,
    target: Target = AUTISM,
    covariates: Sequence[str] = (),
) -> TangentModel:
    """Fit everything on the usable scans. It has a score if each group has at least three subjects.

    `check_offsets` tells whether `offsets` is sound for this cohort.
    """
    sound = usable(cohort)
    cohort = target.labelled(cohort if sound.all() else cohort.take(sound))
    if count_subjects(cohort) < FEWEST_SUBJECTS:
        raise InputError(
            f"tangent needs at least {FEWEST_SUBJECTS} different subjects. Add more, or use networks.",
            "too_few_subjects",
        )
    settings = Settings(offsets, seed, width, terms_of(cohort, covariates))
    model, _ = fit_embedder(cohort, fold_numbers(cohort, seed=seed), settings)
    sample = Sample.of(cohort, target)
    return add_score(model, sample, settings)[0] if sample.support() >= FEWEST_PER_LABEL else model


def fit_embedder(
    cohort: Cohort, folds: np.ndarray, settings: Settings, each_fold: bool = False
) -> tuple[TangentModel, list[TangentModel]]:
    """A model without a score. Its QC reference is what fits without a fold measure on that fold.

    With `each_fold`, those fits come too, each with the reference that the other folds give.
    """
    random = np.random.default_rng(settings.seed)
    mean, lengths = mean_edges(cohort.vectors), cohort.n_timepoints
    blank = TangentModel(cohort.atlas, mean[None], np.empty((0, len(mean))))
    edges, missing = prepare(blank, cohort.vectors)
    others, measured, residuals = [], [], []
    for fold in range(folds.max() + 1):
        fitted = random.permutation(np.flatnonzero(folds != fold))[:MOST_SUBJECTS]
        held = random.permutation(np.flatnonzero(folds == fold))[:MOST_MEASURED]
        other, unseen = _components(edges[fitted], cohort.take(fitted), settings, each_fold), edges[held]
        remove_offsets(unseen, [cohort.sites[row] for row in held], other.sites)
        residuals.append(np.where(missing[held], np.nan, unseen[:, 0] - other.run(unseen).reconstructions))
        others.append(other)
        measured.append(held)
        if not each_fold and sum(map(len, measured)) >= SUBJECTS_FOR_REFERENCE:
            break

    def reference(mean: np.ndarray, used: np.ndarray) -> Arrays:
        rows = np.concatenate(list(compress(measured, used)))
        return fit_reference(mean, edges[rows, 0], np.vstack(list(compress(residuals, used))), lengths[rows])

    for fold, other in enumerate(others if each_fold else ()):
        other.reference |= reference(mean_of(edges, folds != fold)[0], np.arange(len(others)) != fold)
    whole = reference(mean, np.ones(len(others), bool))
    model = _components(edges, cohort, settings, review=True)
    model.reference |= whole | control_centre(edges, cohort.labels)
    model.reference |= fit_recognition(model, cohort)
    for other in others:
        other.reference |= {name: model.reference[name] for name in ("detail", "volume")}
    return model, others if each_fold else []


def add_score(
    embedder: TangentModel, sample: Sample, settings: Settings, whitened: bool = True
) -> tuple[TangentModel, Score, np.ndarray]:
    """`embedder` with a score for the sample's target; that score's fit; and its output for each scan.

    Unless `whitened`, a scan's tangent coordinates depend on no other scan, so they serve every fold.
    """
    cohort, atlas, by_site = sample.cohort, embedder.atlas, settings.offsets != "none"
    some = np.random.default_rng(settings.seed).permutation(len(cohort))[:SUBJECTS_FOR_MEAN]
    mean = embedder.reference["mean"]
    matrix = mean_matrix(fill_edges(cohort.vectors[some], mean, atlas))
    model = TangentModel(atlas, np.tile(mean, (2, 1)), embedder.components, matrix, whitened=whitened)
    features = np.empty((len(cohort), 1, atlas.n_edges), np.float32)
    for rows in slices(len(cohort)):
        features[rows] = prepare(model, cohort.vectors[rows])[0][:, 1:]
    score = fit_score(features[:, 0], sample, settings.terms, by_site)

    sites = fit_offsets(features, cohort, settings.offsets, covariates=code(cohort, settings.terms))
    remove_offsets(features, cohort.sites, sites)
    centre, weights = mean_of(features, np.arange(len(cohort))), score.weights()
    logits = features[:, 0] @ weights - centre[0] @ weights
    bias = score.bias - float(sample.mean(logits).mean())
    model.centre, model.weights = np.vstack([embedder.centre, centre]), np.append(weights, np.float32(bias))
    model.scored, model.reference = True, dict(embedder.reference)
    for controls in control_centre(features, cohort.labels).values():
        model.reference["controls"] = np.vstack([model.reference["controls"], controls])
    for name, site in embedder.sites.items():
        model.sites[name] = site | {"offset": np.vstack([site["offset"], sites[name]["offset"]])}
    fit_adjustments(model, logits, sample, settings.terms, by_site)
    return model, score, model.adjust(logits + bias, cohort)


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
    difference, share = shrinkage(harmonised, controls, centre, len(labels))
    return {"controls": centre + share * difference}


def _components(edges: np.ndarray, cohort: Cohort, settings: Settings, review: bool) -> TangentModel:
    """Site offsets and principal components, from (scans, 1, edges), which is left harmonised."""
    some = np.random.default_rng(settings.seed).permutation(len(cohort))[:MOST_SUBJECTS]
    raw = edges[some, 0]
    sites = fit_offsets(edges, cohort, settings.offsets, covariates=code(cohort, settings.terms))
    remove_offsets(edges, cohort.sites, sites)
    centre = mean_of(edges, np.arange(len(cohort)))
    model = TangentModel(cohort.atlas, centre, principal_components(edges[some, 0] - centre, settings.width))
    model.sites = sites
    model.reference = fit_review(raw, cohort.n_timepoints[some], model.components) if review else {}
    return model
