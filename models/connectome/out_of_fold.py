"""Assessing a cohort with `tangent` fitted on the cohort itself, and no subject by a model that saw it."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cortexserve.cohort import Cohort
from cortexserve.errors import InputError
from models.connectome.fitting.offsets import check_offsets, remove_offsets
from models.connectome.fitting.splits import count_subjects, fold_numbers, rarer_label_count, slices
from models.connectome.qc import Assessment, assess, prepare
from models.connectome.tangent.fit import fit_tangent
from models.connectome.tangent.model import TangentModel

FOLDS = 5
FEWEST_SUBJECTS = 10


class OutOfFold(NamedTuple):
    """`model` is fitted on everyone, for `explain` or to save. `folds` gives each scan's fold."""

    assessments: list[Assessment]
    folds: np.ndarray
    model: TangentModel


def out_of_fold(
    cohort: Cohort, offsets: str = "all", seed: int = 0, progress: Callable[[int, int], object] | None = None
) -> OutOfFold:
    """Scores and QC come from the fold's model. There are scores if each diagnosis has five subjects.

    Each fold has axes of its own, so embeddings come from the model of everyone, which makes them
    comparable. `progress` is told how many fits are done, and how many there are.
    """
    if count_subjects(cohort) < FEWEST_SUBJECTS:
        raise InputError(
            f"Fitting needs at least {FEWEST_SUBJECTS} different subjects. Use networks or a checkpoint.",
            "too_few_subjects",
        )
    check_offsets(cohort, offsets)
    if rarer_label_count(cohort) < FOLDS:  # controls stay known, since offsets may be estimated from them
        cohort = replace(cohort, labels=np.where(cohort.labels == 0, 0, np.nan))
    folds = fold_numbers(cohort, FOLDS)
    results: dict[int, Assessment] = {}
    for fold in range(FOLDS):
        held = np.flatnonzero(folds == fold)
        model = fit_tangent(cohort.take(folds != fold), offsets, seed)
        results.update(zip(held.tolist(), assess(model, cohort.take(held)), strict=True))
        if progress:
            progress(fold + 1, FOLDS + 1)
    model = fit_tangent(cohort, offsets, seed)
    assessments = [results[row] for row in range(len(cohort))]
    embedder = TangentModel(model.atlas, model.centre[:1], model.components)  # skips the costly tangent space
    sites = {name: {"offset": site["offset"][:1]} for name, site in model.sites.items()}
    for rows in slices(len(cohort)):
        edges, _ = prepare(embedder, cohort.vectors[rows])
        remove_offsets(edges, cohort.sites[rows], sites)
        for assessment, embedding in zip(assessments[rows], embedder.run(edges).embeddings, strict=True):
            assessment.embedding = embedding
    if progress:
        progress(FOLDS + 1, FOLDS + 1)
    return OutOfFold(assessments, folds, model)
