"""Every analysis of one cohort, in the order that they build on each other."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cortexserve.cohort import Cohort, Files
from cortexserve.errors import InputError
from models.connectome.analysis.results import Results
from models.connectome.analysis.selection import Listed, read_exclusions
from models.connectome.analysis.study import Options, Study, plan
from models.connectome.base import Arrays, ConnectomeModel
from models.connectome.clusters import FEWEST_SUBJECTS as FEWEST_TO_CLUSTER
from models.connectome.clusters import covariates as cluster_variables
from models.connectome.clusters import find_clusters
from models.connectome.covariates import choose_covariates, terms_of
from models.connectome.explain import explain
from models.connectome.findings import motion_effect, site_findings
from models.connectome.fitting.offsets import OFFSETS, check_offsets, site_rows
from models.connectome.fitting.sample import Sample, person_numbers
from models.connectome.fitting.splits import count_subjects, slices
from models.connectome.loading import load_connectome_model
from models.connectome.out_of_fold import FEWEST_SUBJECTS, Progress, can_predict, fit_and_assess
from models.connectome.qc import NO_TARGET, assess
from models.connectome.sites import estimate_site, has_one_diagnosis
from models.connectome.statistics import permutations as shuffling
from models.connectome.statistics.effects import find_effects
from models.connectome.statistics.prediction import baselines, tested
from models.connectome.tangent.fit import Settings
from models.connectome.target import Target, choose_target, same_target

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
    chosen = _target_for(files.cohort, model, target, groups)
    names = choose_covariates(files.cohort, chosen, covariates)
    options = Options(names, offsets or ("none" if model else "all"), max_fd, permutations, seed)
    progress("Checking the cohort", 0, 1)
    listed = [] if exclude is None else read_exclusions(exclude)
    study = plan(files, model, chosen, options, covariates or (), listed)

    if model:
        _apply(study, sites or {}, progress)
    elif count_subjects(study.sample.cohort) >= FEWEST_SUBJECTS:
        _fit(study, progress)
    else:
        study.assessments = assess(study.model, replace(files.cohort, sites=[]))
    _check(study, progress)
    _test(study, progress)
    return Results.of(study)


def _target_for(
    cohort: Cohort, model: ConnectomeModel | None, name: str | None, groups: Sequence[str] | None
) -> Target:
    if model is None or not model.scored:
        return choose_target(cohort, name, groups)
    if name is None and groups is None:
        return model.target
    if not same_target(chosen := choose_target(cohort, name, groups), model.target):
        raise InputError(
            f"This model predicts {model.target.title}, not {chosen.title}. Fit one on this cohort: leave "
            "the checkpoint out, or over HTTP set fit=true.",
            "bad_target",
        )
    return chosen


def _fit(study: Study, progress: Progress) -> None:
    sample, options = study.sample, study.options
    if options.offsets == "controls" or not can_predict(sample, options.offsets):
        check_offsets(sample.cohort, options.offsets)
    settings = Settings(options.offsets, options.seed, terms=terms_of(sample.cohort, options.covariates))
    (study.assessments, study.folds, study.model), study.prediction = fit_and_assess(
        study.files.cohort, study.rows, sample, settings, options.permutations, progress
    )
    for row, one in enumerate(study.assessments):
        if one.withheld == NO_TARGET and study.prediction:
            one.withheld = f"left_out: {study.flow.reasons[row]}."
        elif one.withheld == NO_TARGET:
            one.withheld = "no_target: No target could be predicted in this cohort."


def _apply(study: Study, sites: Mapping[str, Arrays], progress: Progress) -> None:
    """Use a model that was fitted elsewhere."""
    cohort, model, options, flow = study.files.cohort, study.model, study.options, study.flow
    study.sites = {**sites, **_new_sites(study, {**model.sites, **sites})}
    for rows in slices(len(cohort)):
        progress("Assessing scans", len(study.assessments), len(cohort))
        study.assessments += assess(model, cohort.take(rows), study.sites)
    if not model.scored or not len(study.sample) or options.offsets == "controls":
        return
    seen = np.array([one.trained_on for one in study.assessments], float)
    unsure = np.isnan(seen) & flow.kept
    # Another scan of someone whom the model knows is no fair test either.
    flow.leave_out(np.isin(flow.people, flow.people[seen == 1]), "The model was trained on this person")
    flow.leave_out(np.isnan(study.numbers("prediction")), "Prediction withheld")
    flow.leave_out(unsure, "The model may have been trained on this scan")
    flow.count("In the accuracy")
    if unsure.any():
        study.notes.append(
            "This checkpoint cannot recognise its training scans, so the accuracy leaves out every scan that "
            "is not of a new site. Train it again to have them counted."
        )
    if len(sample := Sample.of(study.sample.cohort, study.sample.target, flow.kept[study.rows])):
        shuffles = shuffling.Shuffles(sample.sites, options.permutations, options.seed)
        scores = sample.mean(study.numbers("logit")[study.rows])
        # The model saw none of these people, so no shuffle refits it.
        study.prediction = tested(sample, scores, scores, shuffles, lambda values: scores[:, None])


def _new_sites(study: Study, known: Mapping[str, Arrays]) -> dict[str, Arrays]:
    cohort, model, offsets = study.sample.cohort, study.model, study.options.offsets
    check_offsets(cohort, offsets)
    new = {name: rows for name, rows in site_rows(cohort.sites).items() if name not in known}
    if new and offsets == "none":
        study.notes.append(
            f"The model has no offset for {len(new)} of the sites, so none was removed there. To estimate "
            "them from this cohort, set offsets to all or controls."
        )
    if not new or offsets == "none":
        return {}
    estimated = {name: site for name in new if (site := _site(model, cohort.take(new[name]), offsets))}
    study.notes.append(
        f"Offsets for {len(estimated)} of {len(new)} new sites were estimated from their own "
        + ("controls. That uses diagnoses, so no accuracy is given." if offsets == "controls" else "scans.")
        + " The others have too few subjects." * (len(estimated) < len(new))
    )
    if estimated and model.scored and not model.target.groups:
        study.notes.append(
            f"An offset moves a new site's mean {model.target.name} to the training mean, so compare "
            "predictions only within a site."
        )
    return estimated


def _site(model: ConnectomeModel, cohort: Cohort, offsets: str) -> Arrays | None:
    if offsets == "all" and has_one_diagnosis(cohort):
        raise InputError(
            "All subjects of a new site have one diagnosis, so removing their mean would remove it too. Use",
            "sites_confounded",
            option="offsets",
            value=["controls", "none"],
        )
    try:
        return estimate_site(model, cohort, cohort.labels == 0 if offsets == "controls" else None)
    except InputError as error:
        if error.code != "too_few_subjects":
            raise
        return None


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
