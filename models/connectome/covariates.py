"""Covariates as columns of numbers, coded so that a model can code a later scan's in the same way."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cortexserve.cohort import Cohort
from cortexserve.errors import InputError
from models.connectome.target import Target, as_words, columns, find_column, is_numeric, require_column

MOTION, NONE = "mean_fd", "none"
MOST_LEVELS = 50
LEAST_MOTION = 0.01  # In mm, so that a mean FD of 0 has a logarithm.


class Term(NamedTuple):
    """A numeric `column`, its `logarithm`, or whether a text column is `level`; less its `mean`.

    `slope` is how much of a model's output goes with one unit of it.
    """

    column: str
    level: str | None = None
    logarithm: bool = False
    mean: float = 0.0
    slope: float = 0.0


def choose_covariates(cohort: Cohort, target: Target, names: Sequence[str] | None) -> list[str]:
    """The columns that were named, and motion where it is known, unless the list is empty or has `none`."""
    names = [names] if isinstance(names, str) else names
    chosen = [require_column(cohort, name) for name in names or () if name.casefold() != NONE]
    own = find_column(cohort, target.name)
    if own in chosen:
        raise InputError(f"{own} is the target, so it cannot be a covariate too.", "bad_covariate")
    declined = names is not None and (not len(names) or len(chosen) < len(names))
    if not declined and own != MOTION and len(set(cohort.mean_fd[np.isfinite(cohort.mean_fd)])) > 1:
        chosen.append(MOTION)
    return sorted(set(chosen) - {"site"})  # Sites have their offsets.


def terms_of(cohort: Cohort, names: Sequence[str]) -> list[Term]:
    """Motion enters with its logarithm too: its effect levels off, and a line would leave false effects."""
    known, terms = columns(cohort), []
    for name in (name for name in names if name in known):
        if is_numeric(known[name]):
            terms += [Term(name), *[Term(name, logarithm=True)] * (name == MOTION)]
            continue
        levels = sorted({word.casefold() for word in as_words(known[name])} - {""})
        if len(levels) > min(MOST_LEVELS, max(2, len(cohort) // 3)):
            raise InputError(
                f"The covariate {name} is text with {len(levels):,} different values, too many to adjust "
                "for. If it is a number, write every cell as one, or as n/a.",
                "bad_covariate",
            )
        terms += [Term(name, level) for level in levels[1:]]
    means = np.nanmean(_raw(cohort, terms), axis=0)
    return [term._replace(mean=float(mean)) for term, mean in zip(terms, means, strict=True)]


def code(cohort: Cohort, terms: Sequence[Term]) -> np.ndarray:
    """(scans, terms). What is unknown counts as the mean, so that nothing is removed for it."""
    return np.nan_to_num(_raw(cohort, terms) - [term.mean for term in terms], posinf=0, neginf=0)


def unknown(cohort: Cohort, name: str) -> np.ndarray:
    """A mask of the scans with no value in a column."""
    return np.array(as_words(columns(cohort).get(name, np.full(len(cohort), "")))) == ""


def slopes_within(values: np.ndarray, covariates: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(terms, ...) by least squares, with a mean for each group. Rows in group −1 are left out."""
    centred = np.zeros(covariates.shape)
    for group in set(groups) - {-1}:
        rows = groups == group
        centred[rows] = covariates[rows] - covariates[rows].mean(axis=0)
    sizes = np.linalg.norm(covariates, axis=0) + 1e-300
    varied = np.linalg.norm(centred, axis=0) > 1e-7 * sizes
    solver = np.linalg.pinv(centred * varied / sizes, rcond=1e-7) / sizes[:, None]
    return np.tensordot(solver.astype(values.dtype), values, 1)


def _raw(cohort: Cohort, terms: Sequence[Term]) -> np.ndarray:
    known, found = columns(cohort) if terms else {}, np.full((len(cohort), len(terms)), np.nan)
    for values, term in zip(found.T, terms, strict=True):
        column = known.get(term.column)
        if column is not None and term.level is not None:
            words = np.array([word.casefold() for word in as_words(column)])
            values[:] = np.where(words == "", np.nan, words == term.level)
        elif column is not None and is_numeric(column):
            values[:] = np.log(np.maximum(column, LEAST_MOTION)) if term.logarithm else column
    return found
