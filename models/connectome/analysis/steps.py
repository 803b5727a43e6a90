"""Every analysis of one cohort, in the order that they build on each other."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cortexserve.atlas import atlas_for, parcel_count
from cortexserve.cohort import Cohort, Files
from cortexserve.errors import InputError
from models.connectome.accuracy import score_report
from models.connectome.analysis.results import Results
from models.connectome.analysis.tables import Study
from models.connectome.base import Arrays, ConnectomeModel
from models.connectome.clusters import FEWEST_SUBJECTS as FEWEST_TO_CLUSTER
from models.connectome.clusters import covariates, find_clusters
from models.connectome.duplicates import flag_duplicates
from models.connectome.explain import explain
from models.connectome.findings import motion_effect, site_findings
from models.connectome.fitting.offsets import check_offsets, site_confounding, site_rows
from models.connectome.fitting.splits import count_subjects, slices
from models.connectome.loading import load_connectome_model
from models.connectome.networks import Networks
from models.connectome.out_of_fold import FEWEST_SUBJECTS, FOLDS, out_of_fold
from models.connectome.qc import Assessment, assess
from models.connectome.sites import estimate_site, has_one_diagnosis

TOP_EDGES = 20

# Told the stage's name, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], object]


def analyse(
    cohort: Cohort | Files,
    model: ConnectomeModel | str | Path | None = None,
    *,
    sites: Mapping[str, Arrays] | None = None,
    offsets: str | None = None,
    seed: int = 0,
    device: str = "auto",
    progress: Progress = lambda stage, done, total: None,
) -> Results:
    """All that `cortexserve cohort` writes. Without `model`, it fits `tangent` on the cohort itself.

    `model` may be a checkpoint's source, to load on `device`, and `sites` are those of `estimate_site`.
    `offsets` defaults to "all" for a fit, and to "none" for a given model: its unknown sites are flagged.
    """
    files = cohort if isinstance(cohort, Files) else Files(cohort)
    cohort = files.cohort
    if isinstance(model, str | Path):
        model = load_connectome_model(model, device)
    if model:
        study = _apply(files, model, dict(sites or {}), offsets or "none", progress)
    elif count_subjects(cohort) >= FEWEST_SUBJECTS:
        study = _fit(files, offsets or "all", seed, progress)
    else:
        model = Networks(atlas_for(parcel_count(cohort.vectors.shape[1])))
        unplaced = assess(model, replace(cohort, sites=[]))
        method = (
            f"With under {FEWEST_SUBJECTS} different subjects nothing can be fitted, so the built-in "
            "networks model was used. It names faults, but gives no score, no z and no site offsets."
        )
        study = Study(files, model, method, unplaced)
    unlabelled = int(np.isnan(cohort.labels).sum())
    if 0 < unlabelled < len(cohort):
        study.notes.append(f"Scans with no diagnosis of ASD or control: {unlabelled:,} of {len(cohort):,}.")
    if site_confounding(cohort.labels, cohort.sites):
        study.notes.append(
            "Site is confounded with diagnosis in this cohort, so scores, accuracy and top edges may only "
            "tell the scanners apart."
        )

    progress("Checking the cohort", 0, 1)
    study.duplicates = flag_duplicates(study.assessments, cohort.vectors)
    study.findings, study.assessments = site_findings(study.assessments, cohort.sites)
    study.motion = motion_effect(cohort)
    if len(cohort) >= FEWEST_TO_CLUSTER:
        progress("Looking for subtypes", 0, 1)
        embeddings = np.array([one.embedding for one in study.assessments])
        study.clusters = find_clusters(embeddings, covariates(cohort), seed=seed)
    if any(one.logit is not None for one in study.assessments):
        progress("Explaining the scores", 0, 1)
        study.explanation = explain(study.model, cohort, study.sites, TOP_EDGES)
        if study.folds is not None or offsets != "controls":
            study.accuracy = _accuracy(study)
    return Results.of(study)


def _fit(files: Files, offsets: str, seed: int, progress: Progress) -> Study:
    cohort = files.cohort
    progress("Fitting tangent", 0, FOLDS + 1)
    assessments, folds, model = out_of_fold(
        cohort, offsets, seed, lambda done, total: progress("Fitting tangent", done, total)
    )
    method = (
        f"tangent was fitted on this cohort in {FOLDS} folds, so each scan's QC and score come from a fit "
        "that never saw its subject. Embeddings and top edges come from a fit on everyone."
    )
    if any(cohort.sites):
        whom = {"all": "all training subjects", "controls": "the training controls"}.get(offsets)
        method += f" Site offsets were estimated from {whom}." if whom else " No site offset was removed."
    study = Study(files, model, method, assessments, folds=folds)
    if not model.scored:
        study.notes.append(f"There are no scores: they need {FOLDS} subjects with ASD and {FOLDS} controls.")
    return study


def _apply(
    files: Files, model: ConnectomeModel, sites: dict[str, Arrays], offsets: str, progress: Progress
) -> Study:
    cohort, notes = files.cohort, []
    check_offsets(cohort, offsets)
    new = {
        name: rows for name, rows in site_rows(cohort.sites).items() if name not in {**model.sites, **sites}
    }
    if new and offsets == "none":
        notes.append(
            f"The model has no offset for {len(new)} of the sites, so none was removed there. To estimate "
            "them from this cohort, set offsets to all or controls."
        )
    elif new:
        estimated = {name: site for name in new if (site := _site(model, cohort.take(new[name]), offsets))}
        sites |= estimated
        notes.append(
            f"Offsets for {len(estimated)} of {len(new)} new sites were estimated from their own "
            + (
                "controls. That uses diagnoses, so no accuracy is given."
                if offsets == "controls"
                else "scans."
            )
            + " The others have too few subjects." * (len(estimated) < len(new))
        )
    assessments: list[Assessment] = []
    for rows in slices(len(cohort)):
        progress("Assessing scans", len(assessments), len(cohort))
        assessments += assess(model, cohort.take(rows), sites)
    method = (
        f"The {model.name} model {model.fingerprint[:12]} was used as it is. Its scores and z hold only for "
        "subjects that it was not trained on."
        if model.reference
        else f"The built-in {model.name} model was used. It names faults, but gives no score and no z."
    )
    return Study(files, model, method, assessments, sites, notes=notes)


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


def _accuracy(study: Study) -> dict[str, Any] | None:
    logits = np.array([None if one.asd_score is None else one.logit for one in study.assessments], float)
    report = score_report(study.files.cohort, logits, study.folds)
    if not report["pooled"]:
        return None
    interval = report["pooled"]["auc_interval"]
    if interval and interval[0] <= 0.5:
        study.notes.append(
            "The scores do not tell the diagnoses apart beyond chance, so the top edges may be noise."
        )
    return report
