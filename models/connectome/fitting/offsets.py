"""Site offsets of training subjects, in a model's own feature space.

A site is a dict of arrays: `offset` (spaces, edges) and `subjects`, the number that it was estimated from.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from cortexserve.cohort import Cohort
from cortexserve.errors import InputError
from models.connectome.base import Arrays
from models.connectome.covariates import slopes_within

OFFSETS = ("all", "controls", "none")
FEWEST_FOR_OFFSET = 3
MOST_EXPLAINED = 0.25


def site_rows(sites: Sequence[str | None]) -> dict[str, np.ndarray]:
    """The rows of each named site."""
    rows: dict[str, list[int]] = {}
    for row, site in enumerate(sites):
        if site is not None:
            rows.setdefault(site, []).append(row)
    return {site: np.array(rows[site]) for site in sorted(rows)}


def mean_of(features: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The mean of some rows, without copying them."""
    shares = np.zeros(len(features), np.float32)
    shares[rows] = 1
    return np.tensordot(shares / shares.sum(), features, 1)


def shrinkage(
    features: np.ndarray, rows: np.ndarray, target: np.ndarray, among: float = np.inf
) -> tuple[np.ndarray, np.ndarray]:
    """The rows' mean minus `target`, and per space the share of that to keep, as (spaces, 1).

    The share is James and Stein's: the part of the squared difference that sampling does not account for.
    If `target` is the mean of a group that includes the rows, `among` is that group's size.
    """
    mean = sum(features[row] for row in rows) / np.float32(len(rows))
    variance = sum(np.square(features[row] - mean).sum(axis=1) for row in rows) / (len(rows) - 1)
    distance = np.maximum(np.square(mean - target).sum(axis=1), 1e-12)
    share = 1 - variance * (1 / len(rows) - 1 / among) / distance
    return mean - target, np.maximum(share, 0)[:, None].astype(np.float32)


def fit_offsets(
    features: np.ndarray,
    cohort: Cohort,
    offsets: str,
    shrink: bool = True,
    covariates: np.ndarray | None = None,
) -> dict[str, Arrays]:
    """Each site's offset from the mean, estimated from `all` its subjects, its `controls`, or `none`.

    As in ComBat, the part of a site's mean that its `covariates` (scans, terms) account for is no offset.
    """
    chosen = cohort.labels == 0 if offsets == "controls" else np.full(len(cohort), offsets == "all")
    target = mean_of(features, chosen) if chosen.any() else features[0]
    covariates = np.empty((len(cohort), 0)) if covariates is None else covariates
    numbers = np.unique([site or "" for site in cohort.sites], return_inverse=True)[1]
    slopes, sites = slopes_within(features, covariates, np.where(chosen, numbers, -1)), {}
    for name, rows in site_rows(cohort.sites).items():
        rows, offset = rows[chosen[rows]], np.zeros_like(target)
        if FEWEST_FOR_OFFSET <= len(rows) < chosen.sum():
            unusual = covariates[rows].mean(axis=0) - covariates[chosen].mean(axis=0)
            expected = target + np.tensordot(unusual.astype(np.float32), slopes, 1)
            difference, share = shrinkage(features, rows, expected, int(chosen.sum()))
            offset = difference * share if shrink else difference
        sites[name] = {"offset": offset, "subjects": np.array([len(rows)])}
    return sites


def remove_offsets(features: np.ndarray, names: Sequence[str | None], sites: Mapping[str, Arrays]) -> None:
    """Subtract each subject's site offset in place. A site that is not in `sites` is left as it is."""
    for subject, name in zip(features, names, strict=True):
        if name is not None and name in sites:
            subject -= sites[name]["offset"]


def check_offsets(cohort: Cohort, offsets: str) -> None:
    """Refuse a way of estimating offsets that would give a wrong result for this cohort."""
    if offsets not in OFFSETS:
        raise InputError(f"offsets must be one of {', '.join(OFFSETS)}.")
    if offsets == "controls" and not (cohort.labels == 0).any():
        raise InputError(
            "No subject is labelled as a control. Give two groups, or use",
            option="offsets",
            value=["all", "none"],
        )
    if offsets == "all" and (reason := site_confounding(cohort.labels, cohort.sites)):
        raise InputError(
            f"{reason} Estimate them from controls if the sites have some, or remove none, and then a score "
            "may only tell the scanners apart. Use",
            "sites_confounded",
            option="offsets",
            value=["controls", "none"],
        )


def site_confounding(labels: np.ndarray, sites: Sequence[str | None]) -> str | None:
    """Why site means must not be removed from this cohort, or None if they may be."""
    from scipy.stats import chi2

    groups = {name: labels[rows][~np.isnan(labels[rows])] for name, rows in site_rows(sites).items()}
    groups = {name: group for name, group in groups.items() if len(group) >= FEWEST_FOR_OFFSET}
    if len(groups) < 2:
        return None
    everyone = np.concatenate(list(groups.values()))
    rate, freedom = everyone.mean(), len(groups) - 1
    if rate in (0, 1):
        return None
    parts = {name: len(g) * (g.mean() - rate) ** 2 / (rate * (1 - rate)) for name, g in groups.items()}
    statistic = sum(parts.values())
    explained = max(0, (statistic - freedom) / (len(everyone) - freedom))
    # A site of one diagnosis counts even among many mixed ones, unless chance could well have made it so.
    pure = [name for name, g in groups.items() if not g.std() and abs(1 - g[0] - rate) ** len(g) < 1e-4]
    if not pure and (explained < MOST_EXPLAINED or chi2.sf(statistic, freedom) > 0.01):
        return None
    worst = (pure or sorted(parts, key=lambda name: -parts[name]))[:3]
    examples = ", ".join(f"{name} has {groups[name].sum():.0f} of {len(groups[name])}" for name in worst)
    return (
        f"Site is confounded with diagnosis: it explains {explained:.0%} of the labels' variance, and of "
        f"the cases {examples}. Removing site means would remove the diagnosis with them."
    )
