"""Subtypes, tested against the null that there is one cluster."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cortexserve.cohort import Cohort
from cortexserve.errors import InputError
from models.connectome.clusters.partitions import partition
from models.connectome.fitting.splits import slices

FEWEST_SUBJECTS, MOST_FITTED, MOST_AXES, MOST_CLUSTERS = 10, 1000, 10, 12
NULL_DRAWS, BOOTSTRAPS = 39, 15
# Any large real cohort differs from a Gaussian, so each further cluster must earn a margin that matters.
LEAST_GAP = 0.15
# Distinct groups also differ in shape, so cutting one of them gains a little, in proportion to the true gap.
LEAST_SHARE = 0.2
OUTLIER_DISTANCE = 3.5
NUISANCES, STRONG_EFFECT = ("site", "mean_fd", "mean_connectivity"), 0.25


@dataclass
class Clusters:
    """`clusters` is 1 for no subtypes. `labels` count from 0, largest first; `coordinates` are for plotting.

    `candidates` gives each number of clusters its `gap` (log of the null's spread within clusters over the
    data's) and `p`, corrected for trying several. `stability` is the mean adjusted Rand index under the
    bootstrap; it means little unless it is above `null_stability`, which one Gaussian reaches.
    `associations` gives each `variable` its `effect` (the share explained, 0 to 1) and Holm-corrected `p`.
    """

    clusters: int
    labels: np.ndarray
    coordinates: np.ndarray
    finding: str
    candidates: list[dict[str, float]]
    stability: float | None = None
    null_stability: float | None = None
    associations: list[dict[str, Any]] = field(default_factory=list)


def covariates(cohort: Cohort) -> dict[str, np.ndarray]:
    """What to set clusters against: the phenotype, site, motion, mean connectivity and diagnosis."""
    strengths = [np.nanmean(cohort.vectors[rows], axis=1) for rows in slices(len(cohort))]
    return {
        **cohort.phenotype,
        "site": np.array([site or "" for site in cohort.sites]),
        "mean_fd": cohort.mean_fd,
        "mean_connectivity": np.concatenate(strengths),
        "diagnosis": np.select([cohort.labels == 1, cohort.labels == 0], ["ASD", "control"], ""),
    }


def find_clusters(
    embeddings: np.ndarray, variables: Mapping[str, np.ndarray] | None = None, most: int = 6, seed: int = 0
) -> Clusters:
    """Try 2 to `most` clusters. In `variables`, NaN and "" are unknown; see `covariates`."""
    if len(embeddings) < FEWEST_SUBJECTS:
        raise InputError(f"Clustering needs at least {FEWEST_SUBJECTS} subjects.", "too_few_subjects")
    if not 2 <= most <= MOST_CLUSTERS:
        raise InputError(f"The most clusters to try must be from 2 to {MOST_CLUSTERS}.")
    if any(len(values) != len(embeddings) for values in (variables or {}).values()):
        raise InputError("Each phenotype column needs one value for each subject.")
    random = np.random.default_rng(seed)
    points, fitted = _leading_axes(np.asarray(embeddings, float), random)
    counts = list(range(2, min(most, len(fitted) // 4, len(np.unique(fitted.round(6), axis=0)) // 2) + 1))
    none = "No subtypes: the subjects form no tighter clusters than one Gaussian cloud does."
    result = Clusters(1, np.zeros(len(points), int), points[:, :2], none, [])
    if not counts:
        return result

    varied = fitted.std(axis=0) > 1e-6 * fitted.std(axis=0).max()  # Copies can leave an axis with no spread.
    points, fitted = points[:, varied], fitted[:, varied]
    nulls = random.standard_normal((NULL_DRAWS, *fitted.shape)) * fitted.std(axis=0)
    found = [partition(fitted, count) for count in counts]
    null_spreads = np.array([[partition(null, count).log_spread for count in counts] for null in nulls])
    expected, error = null_spreads.mean(axis=0), null_spreads.std(axis=0) + 1e-9
    gaps = expected - [one.log_spread for one in found]
    luckiest = ((expected - null_spreads) / error).max(axis=1)
    p = (1 + (luckiest[:, None] >= gaps / error).sum(axis=0)) / (1 + NULL_DRAWS)
    result.candidates = [
        {"clusters": count, "gap": float(gap), "p": float(chance)}
        for count, gap, chance in zip(counts, gaps, p, strict=True)
    ]
    smallest = [
        np.bincount(one.assign(fitted), minlength=n).min() for one, n in zip(found, counts, strict=True)
    ]
    merits = gaps - LEAST_GAP * (np.array(counts) - 1) - error
    passed = (p <= 0.05) & (merits > 0) & (np.array(smallest) >= max(3, 0.02 * len(fitted)))
    if not passed.any():
        return result

    further = np.array(counts) - 1
    margin = max(LEAST_GAP, LEAST_SHARE * (gaps / further)[passed].max())
    best = np.argmax(np.where(passed, gaps - margin * further - error, -np.inf))
    count = result.clusters = counts[best]
    labels = found[best].assign(points)
    result.labels = np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels]
    result.stability, result.null_stability = (_stability(data, count, random) for data in (fitted, nulls[0]))
    result.associations = associations(result.labels, variables or {})
    result.finding = f"{count} clusters are tighter than one Gaussian cloud allows."
    strong = [a["variable"] for a in result.associations if a["effect"] > STRONG_EFFECT and a["p"] < 0.05]
    if nuisances := [name for name in strong if name in NUISANCES]:
        result.finding += f" They follow {' and '.join(nuisances)}, so they may be artefacts, not subtypes."
    return result


def associations(labels: np.ndarray, variables: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
    """Kruskal and Wallis's test for numbers, and chi-squared with Cramér's V² for text. Strongest first."""
    from scipy import stats

    found: list[dict[str, Any]] = []
    for name, column in variables.items():
        values = np.asarray(column)
        numeric = values.dtype.kind in "fiub"
        values = values.astype(float if numeric else str)
        known = np.isfinite(values) if numeric else values != ""
        values, groups = values[known], labels[known]
        levels, clusters = len(np.unique(values)), np.unique(groups)
        if min(levels, len(clusters)) < 2 or (not numeric and levels > min(200, len(values) / 2)):
            continue  # a constant, or a column of names
        if numeric:
            test = stats.kruskal(*(values[groups == cluster] for cluster in clusters))
            effect = test.statistic / (len(values) - 1)
        else:
            table = stats.contingency.crosstab(groups, values).count
            test = stats.chi2_contingency(table, correction=False)
            effect = test.statistic / len(values) / (min(table.shape) - 1)
        found.append(
            {"variable": name, "effect": float(effect), "p": float(test.pvalue), "subjects": len(values)}
        )
    corrected = 0.0
    for rank, association in enumerate(sorted(found, key=lambda association: association["p"])):
        association["p"] = corrected = min(1.0, max(corrected, association["p"] * (len(found) - rank)))
    return sorted(found, key=lambda association: -association["effect"])


def _leading_axes(embeddings: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Everyone on the leading principal axes, and the sample to fit on, which has no gross outlier."""
    distances = np.linalg.norm(embeddings - np.median(embeddings, axis=0), axis=1)
    outliers = distances > max(OUTLIER_DISTANCE * np.median(distances), np.quantile(distances, 0.95))
    rows = np.sort(random.permutation(np.flatnonzero(~outliers))[:MOST_FITTED])
    centred = embeddings - embeddings[rows].mean(axis=0)
    axes = np.linalg.svd(centred[rows], full_matrices=False)[2][: np.clip(len(rows) // 10, 2, MOST_AXES)]
    points = centred @ axes.T
    return points, points[rows]


def _stability(points: np.ndarray, count: int, random: np.random.Generator) -> float:
    from sklearn.metrics import adjusted_rand_score

    labels = partition(points, count).assign(points)
    samples = (points[random.integers(len(points), size=len(points))] for _ in range(BOOTSTRAPS))
    return float(np.mean([adjusted_rand_score(labels, partition(s, count).assign(points)) for s in samples]))
