"""Every analysis of one cohort, in the order that they build on each other."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from app.report.inputs import Inputs
from cortexserve.atlas import atlas_for, parcel_count
from cortexserve.cohort import Cohort
from cortexserve.errors import InputError
from models.connectome import clusters as subtypes
from models.connectome.accuracy import score_report
from models.connectome.base import Arrays, ConnectomeModel
from models.connectome.duplicates import flag_duplicates
from models.connectome.explain import Explanation, explain
from models.connectome.findings import MotionEffect, SiteFinding, motion_effect, site_findings
from models.connectome.fitting.offsets import check_offsets, site_confounding, site_rows
from models.connectome.fitting.splits import count_subjects, slices
from models.connectome.networks import Networks
from models.connectome.out_of_fold import FEWEST_SUBJECTS, FOLDS, out_of_fold
from models.connectome.qc import Assessment, assess
from models.connectome.sites import estimate_site

TOP_EDGES = 20

# Told the stage's name, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], object]


@dataclass
class Results:
    """`assessments` keep only a scan's own flags: what its whole site shares is in `findings`.

    `folds` is set if the model was fitted on this cohort. `notes` say what a reader must know to judge it.
    """

    inputs: Inputs
    model: ConnectomeModel
    method: str
    assessments: list[Assessment]
    sites: Mapping[str, Arrays] = field(default_factory=dict)
    folds: np.ndarray | None = None
    notes: list[str] = field(default_factory=list)
    findings: list[SiteFinding] = field(default_factory=list)
    duplicates: list[list[int]] = field(default_factory=list)
    motion: MotionEffect | None = None
    clusters: subtypes.Clusters | None = None
    accuracy: dict[str, Any] | None = None
    explanation: Explanation | None = None


def analyse(
    inputs: Inputs,
    model: ConnectomeModel | None = None,
    sites: Mapping[str, Arrays] | None = None,
    offsets: str | None = None,
    seed: int = 0,
    progress: Progress = lambda stage, done, total: None,
    explainer: Callable[..., Explanation] = explain,
) -> Results:
    """Use `model` with its stored `sites`, or without one fit `tangent` on the cohort itself.

    `offsets` defaults to "all" for a fit, and to "none" for a given model: its unknown sites are flagged.
    A service passes an `explainer` that waits for its turn at the model.
    """
    cohort = inputs.cohort
    if model:
        results = _apply(inputs, model, dict(sites or {}), offsets or "none", progress)
    elif count_subjects(cohort) >= FEWEST_SUBJECTS:
        results = _fit(inputs, offsets or "all", seed, progress)
    else:
        model = Networks(atlas_for(parcel_count(cohort.vectors.shape[1])))
        unplaced = assess(model, replace(cohort, sites=[]))
        method = (
            f"With under {FEWEST_SUBJECTS} different subjects nothing can be fitted, so the built-in "
            "networks model was used. It names faults, but gives no score, no z and no site offsets."
        )
        results = Results(inputs, model, method, unplaced)
    unlabelled = int(np.isnan(cohort.labels).sum())
    if 0 < unlabelled < len(cohort):
        results.notes.append(f"Scans with no diagnosis of ASD or control: {unlabelled:,} of {len(cohort):,}.")
    if site_confounding(cohort.labels, cohort.sites):
        results.notes.append(
            "Site is confounded with diagnosis in this cohort, so scores, accuracy and top edges may only "
            "tell the scanners apart."
        )

    progress("Checking the cohort", 0, 1)
    results.duplicates = flag_duplicates(results.assessments, cohort.vectors)
    results.findings, results.assessments = site_findings(results.assessments, cohort.sites)
    results.motion = motion_effect(cohort)
    if len(cohort) >= subtypes.FEWEST_SUBJECTS:
        progress("Looking for subtypes", 0, 1)
        embeddings = np.array([one.embedding for one in results.assessments])
        results.clusters = subtypes.find_clusters(embeddings, subtypes.covariates(cohort), seed=seed)
    if any(one.logit is not None for one in results.assessments):
        progress("Explaining the scores", 0, 1)
        results.explanation = explainer(results.model, cohort, results.sites, TOP_EDGES)
        if results.folds is not None or offsets != "controls":
            results.accuracy = _accuracy(results)
    return results


def _fit(inputs: Inputs, offsets: str, seed: int, progress: Progress) -> Results:
    cohort = inputs.cohort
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
    results = Results(inputs, model, method, assessments, folds=folds)
    if not model.scored:
        results.notes.append(
            f"There are no scores: they need {FOLDS} subjects with ASD and {FOLDS} controls."
        )
    return results


def _apply(
    inputs: Inputs, model: ConnectomeModel, sites: dict[str, Arrays], offsets: str, progress: Progress
) -> Results:
    cohort, notes = inputs.cohort, []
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
    return Results(inputs, model, method, assessments, sites, notes=notes)


def _site(model: ConnectomeModel, cohort: Cohort, offsets: str) -> Arrays | None:
    if offsets == "all" and has_one_diagnosis(cohort):
        raise InputError(
            "All subjects of a new site have one diagnosis, so removing their mean would remove it too. Use "
            "--offsets controls or --offsets none.",
            "sites_confounded",
        )
    try:
        return estimate_site(model, cohort, cohort.labels == 0 if offsets == "controls" else None)
    except InputError as error:
        if error.code != "too_few_subjects":
            raise
        return None


def has_one_diagnosis(site: Cohort) -> bool:
    known = site.labels[~np.isnan(site.labels)]
    return len(known) >= FEWEST_SUBJECTS and not np.ptp(known)


def _accuracy(results: Results) -> dict[str, Any] | None:
    logits = np.array([None if one.asd_score is None else one.logit for one in results.assessments], float)
    report = score_report(results.inputs.cohort, logits, results.folds)
    if not report["pooled"]:
        return None
    interval = report["pooled"]["auc_interval"]
    if interval and interval[0] <= 0.5:
        results.notes.append(
            "The scores do not tell the diagnoses apart beyond chance, so the top edges may be noise."
        )
    return report
