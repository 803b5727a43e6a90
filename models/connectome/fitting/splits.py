"""Dividing a cohort so that all scans of a subject stay on one side."""

import re
from collections.abc import Callable

import numpy as np

from cortexserve.cohort import Cohort

SEED, FOLDS = 42, 5


def subject_numbers(cohort: Cohort) -> np.ndarray:
    """For each scan, the row of its subject's first scan. Exact copies count as one subject."""
    numbers = np.empty(len(cohort), int)
    known: dict[str | int, int] = {}
    for row, (name, vector) in enumerate(zip(cohort.people, cohort.vectors, strict=True)):
        content = hash(vector.tobytes())
        numbers[row] = known.setdefault(name, known.get(content, row))
        known.setdefault(content, numbers[row])
    return numbers


def count_subjects(cohort: Cohort) -> int:
    return len(set(subject_numbers(cohort)))


def order_by_content(cohort: Cohort) -> np.ndarray:
    """The rows in an order that depends neither on the input's nor, copies aside, on the scans' names."""
    sums = [np.nansum(cohort.vectors[rows], axis=1, dtype=float) for rows in slices(len(cohort))]
    sites = np.array([site or "" for site in cohort.sites])
    return np.lexsort([sites, np.array(cohort.ids), np.concatenate(sums)])


def order_by_id(cohort: Cohort) -> list[int]:
    """The rows as a table sorted by id would have them, with sub-2 before sub-10."""
    keys = [re.sub(r"\d+", lambda number: number[0].zfill(20), name) for name in cohort.ids]
    return sorted(order_by_content(cohort), key=keys.__getitem__)


def fold_numbers(cohort: Cohort, seed: int = SEED) -> np.ndarray:
    """Each scan's fold: scikit-learn's shuffled StratifiedKFold over people, or KFold for a rare label."""
    from sklearn.model_selection import KFold, StratifiedKFold

    def divide(strata: np.ndarray) -> np.ndarray:
        count, numbers = min(FOLDS, len(strata)), np.empty(len(strata), int)
        kind = StratifiedKFold if np.bincount(strata, minlength=2).min() >= count else KFold
        splits = kind(count, shuffle=True, random_state=seed).split(strata, strata)
        for number, (_, held) in enumerate(splits):
            numbers[held] = number
        return numbers

    return _by_subject(cohort, divide)


def hold_out(cohort: Cohort, share: float) -> tuple[Cohort, Cohort]:
    """The rest, and `share` of the subjects, as scikit-learn's stratified train_test_split picks them."""
    from sklearn.model_selection import train_test_split

    def divide(strata: np.ndarray) -> np.ndarray:
        rows, size = np.arange(len(strata)), max(2, int(np.ceil(share * len(strata))))
        stratify = strata if np.bincount(strata, minlength=2).min() >= 2 else None
        return np.isin(rows, train_test_split(rows, test_size=size, stratify=stratify, random_state=SEED)[1])

    held = _by_subject(cohort, divide)
    return cohort.take(~held), cohort.take(held)


def _by_subject(cohort: Cohort, divide: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Each scan's part, where `divide` gives a part for each of the labels that it is sent.

    People are divided, and a copy under another id then follows its original, so that a stray copy leaves
    everyone else where the usual split puts them. Where copies are common, subjects are divided instead.
    """
    subjects = subject_numbers(cohort)
    first_scans, of_ids = np.unique(subjects), np.sort(np.unique(cohort.people, return_index=True)[1])
    if len(of_ids) - len(first_scans) < 0.01 * len(first_scans):
        first_scans = of_ids
    return divide((cohort.labels[first_scans] == 1).astype(int))[np.searchsorted(first_scans, subjects)]


def slices(count: int, size: int = 64) -> list[slice]:
    """Consecutive ranges of rows, to keep temporary arrays small however large the cohort."""
    return [slice(start, start + size) for start in range(0, count, size)]
