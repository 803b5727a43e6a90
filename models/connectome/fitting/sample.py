"""The people behind a cohort's scans. Every fit of a target, and every test, has one row for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from cortexserve.cohort import Cohort
from models.connectome.covariates import Term, code
from models.connectome.fitting.splits import subject_numbers
from models.connectome.target import Target

SPREAD_PRIOR = 2  # A site's spread is drawn toward the common one, which counts for this many people.


def members(numbers: np.ndarray, count: int = 0) -> sparse.csr_array:
    """(groups, rows), 1 where a row has that group's number. −1 is in no group."""
    rows = np.flatnonzero(numbers >= 0)
    shape = (max(count, numbers.max(initial=-1) + 1), len(numbers))
    return sparse.csr_array((np.ones(len(rows), np.float32), (numbers[rows], rows)), shape)


def means(values: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """The mean of each group's rows, over the values that are known. Numbers count from 0."""
    belongs, seen = members(numbers), ~np.isnan(values)
    if seen.all():
        found = belongs @ values
        return np.divide(found.T, belongs.sum(axis=1), out=found.T).T
    counts = belongs @ seen.astype(np.float32)
    return belongs @ np.where(seen, values, 0) / np.where(counts, counts, np.nan)


def person_numbers(cohort: Cohort) -> np.ndarray:
    """Each scan's person, counted from 0."""
    return np.unique(subject_numbers(cohort), return_inverse=True)[1]


def agreed_values(cohort: Cohort, target: Target) -> np.ndarray:
    """The target of each scan, but NaN for a person who is in both groups."""
    values, people = target.values(cohort), person_numbers(cohort)
    return np.where(means(values, people)[people] % 1 == 0, values, np.nan) if target.groups else values


@dataclass(frozen=True)
class Sample:
    """The people whose target is known. `person` gives each of the cohort's scans its row here, or −1.

    `shares` (people, sites) divides a person's scans among the sites in `site_names`, where "" is none.
    """

    cohort: Cohort
    target: Target
    person: np.ndarray
    values: np.ndarray
    shares: np.ndarray
    site_names: list[str]

    @classmethod
    def of(cls, cohort: Cohort, target: Target, chosen: np.ndarray | bool = True) -> Self:
        """`chosen` is a mask of the scans that may enter."""
        values, person = agreed_values(cohort, target), np.full(len(cohort), -1)
        known = np.isfinite(values) & chosen
        person[known] = np.unique(subject_numbers(cohort)[known], return_inverse=True)[1]
        names, sites = np.unique(np.array([site or "" for site in cohort.sites])[known], return_inverse=True)
        shares = means(np.eye(len(names))[sites], person[known])
        return cls(cohort, target, person, means(values, person), shares, names.tolist())

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def sites(self) -> np.ndarray:
        """The number of each person's main site."""
        return self.shares.argmax(axis=1) if len(self) else np.empty(0, int)

    @cached_property
    def first_scans(self) -> np.ndarray:
        numbers, rows = np.unique(self.person, return_index=True)
        return rows[numbers >= 0]

    def mean(self, by_scan: np.ndarray) -> np.ndarray:
        return means(by_scan, self.person)

    def design(self, terms: Sequence[Term], by_site: bool = True) -> np.ndarray:
        """A column for each site, or else one of ones, and then the covariates."""
        levels = self.shares if by_site else np.ones((len(self), 1))
        return np.hstack([levels, self.mean(code(self.cohort, terms))])

    def support(self, within_sites: bool = False) -> int:
        """The size of the smaller group; for a measure, half of the people who differ from the commonest.

        `within_sites` counts only the sites where the target varies.
        """
        values = self.values
        if within_sites:
            varied = [site for site in set(self.sites) if np.ptp(values[self.sites == site])]
            values = values[np.isin(self.sites, varied)]
        unlike = len(values) - np.unique(values, return_counts=True)[1].max(initial=0)
        return int(unlike if self.target.groups else min(unlike, len(values) // 2))


def site_lines(values: np.ndarray, sites: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each site's mean of a measure (people, problems), and its spread as a share of the common one.

    A site that took children of one school year and a site that took anyone differ in both. People whose
    site is −1 are left out, and a last row stands for a site with nobody in it.
    """
    belongs = members(sites, sites.max() + 2)
    counts, sums = belongs.sum(axis=1)[:, None].astype(float), belongs @ values
    levels = np.where(counts, sums / np.maximum(counts, 1), sums.sum(axis=0) / counts.sum())
    squares, freedom = np.maximum(belongs @ values**2 - sums * levels, 0), np.maximum(counts - 1, 0)
    common = np.maximum(squares.sum(axis=0) / max(freedom.sum(), 1), 1e-300)
    return levels, (squares / np.maximum(freedom, 1) / common) ** (freedom / (freedom + SPREAD_PRIOR) / 2)
