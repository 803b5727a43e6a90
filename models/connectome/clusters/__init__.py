"""Subtypes, tested against the null that there is one cluster."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cortexserve.cohort import Cohort
from cortexserve.errors import InputError
from models.connectome.clusters.partitions import partition
from models.connectome.fitting.sample import means
from models.connectome.fitting.splits import slices
from models.connectome.target import as_words, columns, is_numeric

FEWEST_SUBJECTS, MOST_FITTED, MOST_AXES, MOST_CLUSTERS = 10, 1000, 10, 12
NULL_DRAWS, FEWEST_DRAWS, BOOTSTRAPS = 39, 9, 15
# Any large real cohort differs from a Gaussian, so each further cluster must earn a margin that matters.
LEAST_GAP = 0.15
# Distinct groups also differ in shape, so cutting one of them gains a little, in proportion to the true gap.
LEAST_SHARE = 0.2
OUTLIER_DISTANCE = 3.5
NUISANCES, STRONG_EFFECT = ("site", "mean_fd", "mean_connectivity"), 0.25


@dataclass
class Clusters:
    """`clusters` is 1 for no subtypes. `labels` count from 0, largest first; `coordinates` are for plotting.

    `sizes` counts people. `candidates` gives each number of clusters its `gap` (log of the null's spread
    within clusters over the data's) and `p`, the test that the gap is both real and wide enough, which alone
    decides. `stability` is the mean adjusted Rand index under the bootstrap; it means little unless it is
    above `null_stability`, which one Gaussian reaches. `associations` gives each `variable` its `effect` (the
    share explained, 0 to 1) and Holm-corrected `p`.
    """

    clusters: int
    labels: np.ndarray
    sizes: list[int]
    coordinates: np.ndarray
    finding: str
    candidates: list[dict[str, float]]
    stability: float | None = None
    null_stability: float | None = None
    associations: list[dict[str, Any]] = field(default_factory=list)


def covariates(cohort: Cohort) -> dict[str, np.ndarray]:
    """What to set clusters against: the phenotype, site, motion, mean connectivity and diagnosis."""
    strengths = [np.nanmean(cohort.vectors[rows], axis=1) for rows in slices(len(cohort))]
    return columns(cohort) | {"mean_connectivity": np.concatenate(strengths)}


def find_clusters(
    embeddings: np.ndarray,
    variables: Mapping[str, np.ndarray] | None = None,
    most: int = 6,
    seed: int = 0,
    people: Sequence[Any] | np.ndarray | None = None,
) -> Clusters:
    """Try 2 to `most` clusters. In `variables`, NaN and "" are unknown; see `covariates`.

    `people` says whose each row is. A person counts once, by the mean of their rows, which all get one label.
    """
    if not 2 <= most <= MOST_CLUSTERS:
        raise InputError(f"The most clusters to try must be from 2 to {MOST_CLUSTERS}.")
    if any(len(values) != len(embeddings) for values in (variables or {}).values()):
        raise InputError("Each phenotype column needs one value for each subject.")
    numbers = np.arange(len(embeddings)) if people is None else np.unique(people, return_inverse=True)[1]
    if len(set(numbers)) < FEWEST_SUBJECTS:
        raise InputError(f"Clustering needs at least {FEWEST_SUBJECTS} different people.", "too_few_subjects")
    points = means(np.asarray(embeddings, float), numbers)
    order = np.lexsort(points.T[::-1])  # So that the order of the input does not matter.
    numbers = np.argsort(order)[numbers]
    each = {name: _by_person(np.asarray(values), numbers) for name, values in (variables or {}).items()}
    found = _find(points[order], each, most, seed)
    return replace(found, labels=found.labels[numbers], coordinates=found.coordinates[numbers])


def _by_person(values: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """The mean of numbers; and text where a person's rows agree."""
    if is_numeric(values):
        return means(values.astype(float), numbers)
    words: list[set[str]] = [set() for _ in range(numbers.max() + 1)]
    for number, word in zip(numbers, as_words(values), strict=True):
        words[number] |= {word} - {""}
    return np.array([own.pop() if len(own) == 1 else "" for own in words])


def _find(embeddings: np.ndarray, variables: Mapping[str, np.ndarray], most: int, seed: int) -> Clusters:
    from scipy.special import ndtr

    random = np.random.default_rng(seed)
    points, fitted = _leading_axes(embeddings, random)
    counts = list(range(2, min(most, len(fitted) // 4, len(np.unique(fitted.round(6), axis=0)) // 2) + 1))
    none = "No subtypes: the people form no clusters that are clearly tighter than one Gaussian cloud's."
    result = Clusters(1, np.zeros(len(points), int), [len(points)], points[:, :2], none, [])
    if not counts:
        return result

    varied = fitted.std(axis=0) > 1e-6 * fitted.std(axis=0).max()  # Copies can leave an axis with no spread.
    points, fitted = points[:, varied], fitted[:, varied]
    nulls = random.standard_normal((NULL_DRAWS, *fitted.shape)) * fitted.std(axis=0)
    found = [partition(fitted, count) for count in counts]
    further, spreads = np.array(counts) - 1, []
    for null in nulls:
        spreads.append([partition(null, count).log_spread for count in counts])
        null_spreads = np.array(spreads)
        expected, error = null_spreads.mean(axis=0), null_spreads.std(axis=0) + 1e-9
        gaps = expected - [one.log_spread for one in found]
        if len(spreads) >= FEWEST_DRAWS and (gaps < LEAST_GAP * further).all():
            break  # No gap reaches its margin, so none is near passing.
    luckiest = ((expected - null_spreads) / error).max(axis=1)
    p = (1 + (luckiest[:, None] >= gaps / error).sum(axis=0)) / (1 + len(spreads))
    smallest = [
        np.bincount(one.assign(fitted), minlength=n).min() for one, n in zip(found, counts, strict=True)
    ]
    # A claim of several parts is as doubtful as the weakest of them.
    p = np.maximum(p, ndtr((LEAST_GAP * further - gaps) / error))
    p[np.array(smallest) < max(3, 0.02 * len(fitted))] = 1
    result.candidates = [
        {"clusters": count, "gap": float(gap), "p": float(chance)}
        for count, gap, chance in zip(counts, gaps, p, strict=True)
    ]
    if not (passed := p <= 0.05).any():
        return result

    margin = max(LEAST_GAP, LEAST_SHARE * (gaps / further)[passed].max())
    best = np.argmax(np.where(passed, gaps - margin * further - error, -np.inf))
    count = result.clusters = counts[best]
    labels = found[best].assign(points)
    result.labels = np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels]
    result.sizes = np.bincount(result.labels).tolist()
    result.stability, result.null_stability = (_stability(data, count, random) for data in (fitted, nulls[0]))
    result.associations = associations(result.labels, variables)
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
        numeric = is_numeric(values)
        values = values.astype(float if numeric else str)
        known = np.isfinite(values) if numeric else values != ""
        values, groups = values[known], labels[known]
        levels, clusters = len(np.unique(values)), np.unique(groups)
        if min(levels, len(clusters)) < 2 or (not numeric and levels > min(200, len(values) / 2)):
            continue  # a constant, or a column of names
        if numeric:
            statistic, p = stats.kruskal(*(values[groups == cluster] for cluster in clusters))
            effect = statistic / (len(values) - 1)
        else:
            table = stats.contingency.crosstab(groups, values).count
            statistic, p, *_ = stats.chi2_contingency(table, correction=False)
            effect = statistic / len(values) / (min(table.shape) - 1)
        found.append({"variable": name, "effect": float(effect), "p": float(p), "subjects": len(values)})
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
