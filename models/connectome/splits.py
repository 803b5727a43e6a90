"""Dividing a cohort so that all scans of a subject stay on one side."""

import numpy as np

from cortexserve.cohort import Cohort

SEED = 42


def subject_numbers(cohort: Cohort) -> np.ndarray:
    """For each scan, its subject's number in order of first appearance. Exact copies are one subject."""
    numbers = np.empty(len(cohort), int)
    known: dict[str | int, int] = {}
    for row, (name, vector) in enumerate(zip(cohort.ids, cohort.vectors, strict=True)):
        content = hash(vector.tobytes())
        numbers[row] = known.setdefault(name, known.get(content, row))
        known.setdefault(content, numbers[row])
    return np.unique(numbers, return_inverse=True)[1]


def fold_numbers(cohort: Cohort, folds: int = 5, seed: int = SEED) -> np.ndarray:
    """Each scan's fold: scikit-learn's shuffled StratifiedKFold over subjects, or KFold for a rare label."""
    from sklearn.model_selection import KFold, StratifiedKFold

    subjects, strata = _subjects(cohort)
    folds = min(folds, len(strata))
    splitter = StratifiedKFold if np.bincount(strata, minlength=2).min() >= folds else KFold
    numbers = np.empty(len(strata), int)
    for number, (_, held) in enumerate(
        splitter(folds, shuffle=True, random_state=seed).split(strata, strata)
    ):
        numbers[held] = number
    return numbers[subjects]


def hold_out(cohort: Cohort, share: float, seed: int = SEED) -> tuple[Cohort, Cohort]:
    """The rest, and `share` of the subjects, as scikit-learn's stratified train_test_split picks them."""
    from sklearn.model_selection import train_test_split

    subjects, strata = _subjects(cohort)
    size = max(2, int(np.ceil(share * len(strata))))
    stratify = strata if np.bincount(strata, minlength=2).min() >= 2 else None
    _, chosen = train_test_split(np.arange(len(strata)), test_size=size, stratify=stratify, random_state=seed)
    held = np.isin(subjects, chosen)
    return cohort.take(~held), cohort.take(held)


def rarer_label_count(cohort: Cohort) -> int:
    """How many subjects have the rarer diagnosis."""
    subjects = subject_numbers(cohort)
    return min(len(set(subjects[cohort.labels == label])) for label in (0, 1))


def _subjects(cohort: Cohort) -> tuple[np.ndarray, np.ndarray]:
    subjects = subject_numbers(cohort)
    first_scans = np.unique(subjects, return_index=True)[1]
    return subjects, (cohort.labels[first_scans] == 1).astype(int)


def slices(count: int, size: int = 64) -> list[slice]:
    """Consecutive ranges of rows, to keep temporary arrays small however large the cohort."""
    return [slice(start, start + size) for start in range(0, count, size)]
