"""Assessing a cohort with `tangent` fitted on the cohort itself, and nobody by a model that saw them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cortexserve.cohort import Cohort
from cortexserve.errors import InputError
from models.connectome.fitting.offsets import check_offsets, remove_offsets
from models.connectome.fitting.sample import Sample, person_numbers
from models.connectome.fitting.splits import count_subjects, order_by_content, slices
from models.connectome.qc import Assessment, assess, prepare, usable
from models.connectome.statistics.permutations import FEWEST, Shuffles, deal_folds
from models.connectome.statistics.prediction import FOLDS, Prediction, cross_validated, repeats_for
from models.connectome.tangent.fit import Settings, add_score, fit_embedder
from models.connectome.tangent.model import TangentModel
from models.connectome.target import AUTISM

FEWEST_SUBJECTS = 10

# Told the stage's name, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], object]


class OutOfFold(NamedTuple):
    """`model` is fitted on everyone, for `explain` or to save. `folds` has −1 for a scan in no fit."""

    assessments: list[Assessment]
    folds: np.ndarray
    model: TangentModel


def out_of_fold(cohort: Cohort, offsets: str = "all", seed: int = 0) -> OutOfFold:
    """The assessments of `analyse`, for autism and with no covariates."""
    rows = order_by_content(cohort)
    rows = rows[usable(cohort)[rows]]
    if count_subjects(fitted := cohort.take(rows)) < FEWEST_SUBJECTS:
        raise InputError(
            f"Fitting needs at least {FEWEST_SUBJECTS} different subjects. Use networks or a checkpoint.",
            "too_few_subjects",
        )
    check_offsets(fitted, offsets)
    sample, settings = Sample.of(fitted, AUTISM), Settings(offsets, seed)
    return fit_and_assess(cohort, rows, sample, settings, FEWEST, lambda stage, done, total: None)[0]


def can_predict(sample: Sample, offsets: str) -> bool:
    return sample.support(within_sites=offsets != "none") >= FOLDS


def fit_and_assess(
    everyone: Cohort, rows: np.ndarray, sample: Sample, settings: Settings, shuffles: int, progress: Progress
) -> tuple[OutOfFold, Prediction | None]:
    """Fit on `sample.cohort`, which is those `rows` of `everyone`, and assess all of `everyone`.

    QC comes from the first repeat of the folds. Each fold has axes of its own, so embeddings come from the
    model of all rows, which makes them comparable. That model also predicts for people outside the sample.
    """
    cohort, people = sample.cohort, person_numbers(sample.cohort)
    strata = np.unique([site or "" for site in cohort.sites], return_inverse=True)[1]
    strata = strata[np.unique(people, return_index=True)[1]] - len(cohort)
    strata[people[sample.first_scans]] = sample.sites
    repeats = deal_folds(strata, FOLDS, repeats_for(len(strata)), settings.seed)[:, people]
    progress("Fitting tangent", 0, FOLDS + 1)
    embedder, others = fit_embedder(cohort, repeats[0], settings, each_fold=True)
    found: dict[int, Assessment] = {}
    folds = np.full(len(everyone), -1)
    folds[rows] = repeats[0]
    for fold, judge in enumerate([embedder, *others], -1):
        judged = np.flatnonzero(folds < 0) if judge is embedder else rows[repeats[0] == fold]
        for held in (judged[part] for part in slices(len(judged), 512)):
            found |= dict(zip(held, assess(judge, everyone.take(held)), strict=True))
        progress("Fitting tangent", fold + 2, FOLDS + 1)
    assessments = [found[row] for row in range(len(everyone))]
    for part in slices(len(cohort)):
        edges, _ = prepare(embedder, cohort.vectors[part])
        remove_offsets(edges, cohort.sites[part], embedder.sites)
        for row, embedding in zip(rows[part], embedder.run(edges).embeddings, strict=True):
            assessments[row].embedding = embedding
    if not can_predict(sample, settings.offsets):
        return OutOfFold(assessments, folds, embedder), None

    progress("Predicting, and shuffling the labels", 0, 1)
    model, score, logits = add_score(embedder, sample, settings, whitened=False)
    orders = Shuffles(sample.sites, shuffles, settings.seed)
    prediction = cross_validated(score, repeats[:, sample.first_scans], orders)
    logits = np.where(sample.person >= 0, prediction.logits[sample.person], logits)
    for row, logit, value in zip(rows, logits.tolist(), model.target.predict(logits).tolist(), strict=True):
        one = assessments[row]
        one.logit, one.prediction, one.asd_score = logit, value, value if model.target.is_autism else None
        # Nothing is withheld as unlike the training data, since the cohort is its own standard.
        one.withheld, one.trained_on = None, False
    return OutOfFold(assessments, folds, model), prediction
