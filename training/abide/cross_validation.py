"""Cross-validation of a connectome model, beside a ridge baseline. Everything is fitted inside the fold."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cortexserve.cohort import Cohort
from cortexserve.commandline import track
from cortexserve.errors import InputError
from models.connectome.accuracy import figures_for, score_report
from models.connectome.base import ConnectomeModel
from models.connectome.fitting.offsets import fit_offsets, remove_offsets, site_rows
from models.connectome.fitting.sample import Sample
from models.connectome.fitting.score import fit_adjustments, fit_score
from models.connectome.fitting.splits import FOLDS, fold_numbers, slices, subject_numbers
from models.connectome.networks import Networks
from models.connectome.qc import assess, prepare
from models.connectome.sites import estimate_site
from models.connectome.tangent.fit import mean_edges
from models.connectome.target import AUTISM, Target

Fit = Callable[..., ConnectomeModel]  # takes the training cohort
# By scan: the output (NaN without a score), the model's squared error and the mean connectome's.
HeldOut = tuple[np.ndarray, ...]


def held_out(model: ConnectomeModel, training: Cohort, unseen: Cohort) -> HeldOut:
    results, mean = assess(model, unseen), mean_edges(training.vectors)
    return (
        # A copy that was saved another way can land on both sides of a split.
        np.array([None if result.trained_on else result.logit for result in results], float),
        np.array([result.reconstruction_mse for result in results]),
        np.concatenate([np.nanmean((unseen.vectors[r] - mean) ** 2, axis=1) for r in slices(len(unseen))]),
    )


def summarise(cohort: Cohort, found: HeldOut, folds: np.ndarray | None, target: Target) -> dict[str, Any]:
    logits, errors, mean_errors = found
    r2 = 1 - errors.sum() / max(mean_errors.sum(), 1e-12)
    return {**score_report(cohort, logits, folds, target), "reconstruction_r2": float(r2)}


def cross_validate(
    cohort: Cohort, fit: Fit, offsets: str = "all", leave_sites_out: bool = True, target: Target = AUTISM
) -> dict[str, Any]:
    """Five stratified folds of subjects with their scores pooled, then up to five folds of whole sites."""
    folds, subjects = fold_numbers(cohort), subject_numbers(cohort)
    figures, baseline = np.empty((3, len(cohort))), np.empty(len(cohort))
    for fold in track(range(folds.max() + 1), "folds of subjects"):
        held = folds == fold
        training, unseen = cohort.take(~held), cohort.take(held)
        model = fit(training)
        figures[:, held] = held_out(model, training, unseen)
        baseline[held] = _ridge(model, training, unseen, offsets) if model.scored else np.nan
    report = summarise(cohort, tuple(figures), folds, target)
    report["ridge_baseline"] = figures_for(target)(target.values(cohort), baseline, subjects, True)
    if leave_sites_out and report["pooled"]:
        report["sites_left_out"] = _sites_left_out(cohort, fit, offsets, target)
    return report


def _ridge(model: ConnectomeModel, training: Cohort, unseen: Cohort, offsets: str) -> np.ndarray:
    """Outputs of a ridge on the harmonised edges."""
    filler = Networks(model.atlas)
    (known, _), (new, _) = prepare(filler, training.vectors), prepare(filler, unseen.vectors)
    sites = fit_offsets(known, training, offsets)
    remove_offsets(known, training.sites, sites)
    remove_offsets(new, unseen.sites, sites)
    sample, by_site = Sample.of(training, model.target), offsets != "none"
    score = fit_score(known[:, 0], sample, model.covariates, by_site)
    weights, filler.sites = score.weights(), sites
    logits = known[:, 0] @ weights
    fit_adjustments(filler, logits, sample, model.covariates, by_site)
    return filler.adjust(new[:, 0] @ weights - sample.mean(logits).mean() + score.bias, unseen)


def _sites_left_out(cohort: Cohort, fit: Fit, offsets: str, target: Target) -> dict[str, Any] | None:
    """Unseen sites as they come, and with an offset estimated from their own subjects, without labels."""
    sites, subjects = site_rows(cohort.sites), subject_numbers(cohort)
    if len(sites) < 2:
        return None
    groups: list[list[str]] = [[] for _ in range(min(FOLDS, len(sites)))]
    for name in sorted(sites, key=lambda name: -len(sites[name])):
        min(groups, key=lambda group: sum(len(sites[member]) for member in group)).append(name)
    plain, adapted = np.full((2, len(cohort)), np.nan)
    for group in track(groups, "folds of sites"):
        left_out = subjects[np.concatenate([sites[name] for name in group])]
        try:
            model = fit(cohort.take(~np.isin(subjects, left_out)))
        except InputError as error:
            if error.code != "too_few_subjects":
                raise
            continue
        for name in group:
            rows, unseen = sites[name], cohort.take(sites[name])
            plain[rows] = adapted[rows] = np.array([result.logit for result in assess(model, unseen)], float)
            try:
                added = {name: estimate_site(model, unseen)} if offsets == "all" else {}
            except InputError:  # too small a site for an offset
                continue
            adapted[rows] = np.array([result.logit for result in assess(model, unseen, added)], float)
    figures, values = figures_for(target), target.values(cohort)
    return {
        "without_offset": figures(values, plain, subjects, True),
        "with_offset": figures(values, adapted, subjects, True),
        "by_site": {name: figures(values[r], adapted[r], subjects[r]) for name, r in sites.items()},
    }
