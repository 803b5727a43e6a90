"""How well predictions meet the truth, in people that a model did not train on."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cortexserve.cohort import Cohort
from models.connectome.fitting.offsets import site_rows
from models.connectome.fitting.sample import Sample, means
from models.connectome.target import AUTISM, Target, as_words

BOOTSTRAPS = 500
# In cross-validation each pair of people counts twice, once with each in training. That doubles the variance
# of a score near chance, which a bootstrap of the fixed scores cannot see.
REFITTED = 2**0.5
# The figures that get an interval, and their limits.
BOUNDS = {"auc": (0, 1), "accuracy": (0, 1), "r": (-1, 1), "mae": (0, np.inf)}

Figures = dict[str, Any]
# From each person's mean value and output, and weights (resamples, people).
Measures = Callable[[np.ndarray, np.ndarray, np.ndarray], dict[str, np.ndarray]]


def auc(labels: np.ndarray, scores: np.ndarray) -> float | None:
    """The chance that a subject labelled 1 outscores one labelled 0, or None without both."""
    return finite(within_sites(labels[:, None], scores[:, None], np.zeros(len(labels), int), "auc")[0])


def within_sites(values: np.ndarray, scores: np.ndarray, sites: np.ndarray, measure: str) -> np.ndarray:
    """For each column of (people, problems), the `auc` over pairs from one site, or the `r` about each site's
    means. It is NaN where the values vary within no site, and chance where the scores do not."""
    from scipy.stats import rankdata

    product, size, other_size = np.zeros((3, max(values.shape[1], scores.shape[1])))
    for site in np.unique(sites):
        truth, guess = values[sites == site].astype(float), scores[sites == site]
        guess = rankdata(guess, axis=0) if measure == "auc" else guess.astype(float)
        truth, guess = (part - part[0] for part in (truth, guess))  # So that a constant is exactly 0.
        truth, guess = truth - truth.mean(axis=0), guess - guess.mean(axis=0)
        product += (truth * guess).sum(axis=0)
        size += np.square(truth).sum(axis=0) * (len(truth) if measure == "auc" else 1)
        other_size += np.square(guess).sum(axis=0)
    size[size == 0] = np.nan
    return 0.5 + product / size if measure == "auc" else product / np.sqrt(size * other_size + 1e-300)


def _of_groups(labels: np.ndarray, logits: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    ranks = np.unique(logits, return_inverse=True)[1]
    cases, controls = weights * (labels > 0.5), weights * (labels <= 0.5)
    order, starts = np.argsort(ranks), np.searchsorted(np.sort(ranks), np.arange(ranks.max() + 1))
    above, below = (np.add.reduceat(part[:, order], starts, axis=1) for part in (cases, controls))
    hits, rejections = cases @ (logits > 0), controls @ (logits <= 0)
    cases, controls = cases.sum(axis=1), controls.sum(axis=1)
    return {
        "auc": (above * (below.cumsum(axis=1) - below / 2)).sum(axis=1) / (cases * controls),
        "accuracy": (hits + rejections) / (cases + controls),
        "majority_rate": np.maximum(cases, controls) / (cases + controls),
        "sensitivity": hits / cases,
        "specificity": rejections / controls,
        "balanced_accuracy": (hits / cases + rejections / controls) / 2,
    }


def _of_measure(values: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    """`mae_of_mean` is the mean absolute error of always answering the mean."""
    truth, guess = (part - (weights @ part / len(part))[:, None] for part in (values, predictions))
    squares = (weights * truth**2).sum(axis=1)
    return {
        "r": (weights * truth * guess).sum(axis=1) / np.sqrt(squares * (weights * guess**2).sum(axis=1)),
        "r2": 1 - weights @ (values - predictions) ** 2 / squares,
        "mae": weights @ np.abs(values - predictions) / len(values),
        "mae_of_mean": (weights * np.abs(truth)).sum(axis=1) / len(values),
    }


def _figures(
    measures: Measures, values: np.ndarray, outputs: np.ndarray, subjects: np.ndarray, refitted: bool = False
) -> Figures | None:
    """Figures over `subjects`, with 95% intervals. NaN values and outputs are left out."""
    known = ~np.isnan(values + outputs) & (subjects >= 0)
    if not known.any():
        return None
    people = np.unique(subjects[known], return_inverse=True)[1]
    count, random = int(people.max() + 1), np.random.default_rng(0)
    resamples = (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(BOOTSTRAPS))
    weights = np.array([np.ones(count), *resamples])
    with np.errstate(divide="ignore", invalid="ignore"):
        found = measures(means(values[known], people), means(outputs[known], people), weights)
    figures: Figures = {"scans": len(people), "people": count}
    figures |= {name: finite(column[0]) for name, column in found.items()}
    for name in (name for name in found if name in BOUNDS):
        value, drawn = figures[name], found[name][np.isfinite(found[name])]
        figures[f"{name}_interval"] = None
        if value is not None:
            reach = (np.quantile(drawn, [0.025, 0.975]) - value) * (REFITTED if refitted else 1)
            figures[f"{name}_interval"] = np.clip(value + reach, *BOUNDS[name]).tolist()
    return figures


classification, regression = partial(_figures, _of_groups), partial(_figures, _of_measure)


def figures_for(target: Target) -> Callable[..., Figures | None]:
    return classification if target.groups else regression


def score_report(
    cohort: Cohort, logits: np.ndarray, folds: np.ndarray | None = None, target: Target = AUTISM
) -> dict[str, Any]:
    """The figures of held-out `logits`: `pooled`, `by_sex` and, given their numbers, `by_fold`.

    `within_sites` is the AUC or r among people of one site.
    """
    sample = Sample.of(cohort, target, ~np.isnan(logits))
    values = target.values(cohort)

    def of(rows: np.ndarray | slice) -> Figures | None:
        return figures_for(target)(values[rows], logits[rows], sample.person[rows], folds is not None)

    def by(names: np.ndarray | None) -> dict[str, Any]:
        groups = site_rows([] if names is None else [name or None for name in as_words(names)])
        return {name: of(rows) for name, rows in groups.items()}

    within = within_sites(sample.values[:, None], sample.mean(logits)[:, None], sample.sites, target.measure)
    return {
        "pooled": of(slice(None)),
        "within_sites": finite(within[0]),
        "by_sex": by(cohort.phenotype.get("sex")),
        "by_fold": by(None if folds is None else folds + 1),
    }


def finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
