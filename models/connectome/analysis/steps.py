"""Every analysis of one cohort, in the order that they build on each other."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cortexserve.cohort import Cohort, Files
from cortexserve.errors import InputError
from models.connectome.analysis.applying import apply_model
from models.connectome.analysis.planning import plan, target_for
from models.connectome.analysis.results import Results
from models.connectome.analysis.selection import Listed, read_exclusions
from models.connectome.analysis.study import Options, Study
from models.connectome.base import Arrays, ConnectomeModel
from models.connectome.clusters import FEWEST_SUBJECTS as FEWEST_TO_CLUSTER
from models.connectome.clusters import covariates as cluster_variables
from models.connectome.clusters import find_clusters
from models.connectome.covariates import choose_covariates, terms_of
from models.connectome.explain import explain
from models.connectome.findings import motion_effect, site_findings
from models.connectome.fitting.offsets import OFFSETS, check_offsets
from models.connectome.fitting.sample import person_numbers
from models.connectome.fitting.splits import count_subjects
from models.connectome.loading import load_connectome_model
from models.connectome.out_of_fold import FEWEST_SUBJECTS, Progress, can_predict, fit_and_assess
from models.connectome.qc import NO_TARGET, assess
from models.connectome.statistics import permutations as shuffling
from models.connectome.statistics.effects import find_effects
from models.connectome.statistics.prediction import baselines
from models.connectome.tangent.fit import Settings

TOP_EDGES = 20


def analyse(
    cohort: Cohort | Files,
    model: ConnectomeModel | str | Path | None = None,
    *,
    target: str | None = None,
    groups: Sequence[str] | None = None,
    covariates: Sequence[str] | None = None,
    exclude: str | Path | Iterable[str | Listed] | None = None,
    max_fd: float | None = None,
    permutations: int = shuffling.DEFAULT,
    sites: Mapping[str, Arrays] | None = None,
    offsets: str | None = None,
    seed: int = 0,
    device: str = "auto",
    progress: Progress = lambda stage, done, total: None,
) -> Results:
    """All that `cortexserve cohort` writes. Without `model`, it fits `tangent` on the cohort itself.

    `target` is a column, and `groups` its case and control; with neither, the target is autism, or the
    model's. Motion joins the `covariates` unless they are empty or hold "none". `exclude` is a file, ids, or
    an earlier result's `exclude` table. `model` may be a checkpoint's source, to load on `device`, and
    `sites` are those of `estimate_site`. `offsets` defaults to "all" for a fit, and to "none" for a model.
    """
    files = cohort if isinstance(cohort, Files) else Files(cohort)
    if offsets not in (None, *OFFSETS):
        raise InputError(f"offsets must be one of {', '.join(OFFSETS)}.")
    if not shuffling.FEWEST <= permutations <= shuffling.MOST:
        raise InputError(f"permutations must be from {shuffling.FEWEST} to {shuffling.MOST:,}.")
    if isinstance(model, str | Path):
        model = load_connectome_model(model, device)
    chosen = target_for(files.cohort, model, target, groups)
    names = choose_covariates(files.cohort, chosen, covariates)
    options = Options(names, offsets or ("none" if model else "all"), max_fd, permutations, seed)
    progress("Checking the cohort", 0, 1)
    listed = [] if exclude is None else read_exclusions(exclude)
    study = plan(files, model, chosen, options, covariates or (), listed)

    if model:
        apply_model(study, sites or {}, progress)
    elif count_subjects(study.sample.cohort) >= FEWEST_SUBJECTS:
        _fit(study, progress)
    else:
        study.assessments = assess(study.model, replace(files.cohort, sites=[]))
    _check(study, progress)
    _test(study, progress)
    return Results.of(study)


def _fit(study: Study, progress: Progress) -> None:
    sample, options = study.sample, study.options
    if options.offsets == "controls" or not can_predict(sample, options.offsets):
        check_offsets(sample.cohort, options.offsets)
    settings = Settings(options.offsets, options.seed, terms=terms_of(sample.cohort, options.covariates))
    (study.assessments, study.folds, study.model), study.prediction = fit_and_assess(
        study.files.cohort, study.rows, sample, settings, options.permutations, progress
    )
    for row, one in enumerate(study.assessments):
        if one.withheld == NO_TARGET:
            one.withheld = (
                f"left_out: {study.flow.reasons[row]}."
                if study.prediction
                else "no_target: No target could be predicted in this cohort."
            )


def _check(study: Study, progress: Progress) -> None:
    kept = study.sample.cohort
    for row in (row for group in study.duplicates for row in group):
        study.assessments[row].flags = list(dict.fromkeys([*study.assessments[row].flags, "duplicate"]))
    study.findings, study.own = site_findings(study.assessments, study.files.cohort.sites)
    if count_subjects(kept) >= FEWEST_TO_CLUSTER:
        progress("Looking for subtypes", 0, 1)
        study.motion = motion_effect(kept)
        embeddings = np.array([study.assessments[row].embedding for row in study.rows])
        variables = cluster_variables(kept)
        variables.pop("participant_id", None)
        study.clusters = find_clusters(embeddings, variables, 6, study.options.seed, person_numbers(kept))


def _test(study: Study, progress: Progress) -> None:
    sample, options, found = study.sample, study.options, study.prediction
    if found:
        study.accuracy = found.accuracy(None if study.folds is None else study.folds[study.rows])
        study.baselines = baselines(found, options.covariates, options.seed)
    if can_predict(sample, "all"):
        progress("Testing each edge", 0, 1)
        shuffles = shuffling.Shuffles(sample.sites, options.permutations, options.seed)
        study.effects = find_effects(sample, options.covariates, shuffles)
    if (predicted := ~np.isnan(study.numbers("prediction")[study.rows])).any():
        progress("Explaining the predictions", 0, 1)
        explained = sample.cohort if predicted.all() else sample.cohort.take(predicted)
        study.explanation = explain(study.model, explained, study.sites, TOP_EDGES)
