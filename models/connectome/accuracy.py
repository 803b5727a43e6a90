"""Accuracy, AUC and reconstruction R² of subjects that a model did not train on."""

from typing import Any

import numpy as np

from cortexserve.cohort import Cohort
from models.connectome.fitting.offsets import site_rows
from models.connectome.fitting.splits import subject_numbers

BOOTSTRAPS = 500


def auc(labels: np.ndarray, scores: np.ndarray) -> float | None:
    """The chance that a subject labelled 1 outscores one labelled 0, or None without both."""
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(labels, scores)) if 0 < labels.sum() < len(labels) else None


def _resampled_auc(labels: np.ndarray, ranks: np.ndarray, weights: np.ndarray) -> float | None:
    """scikit-learn would check and sort the scores again for each of a report's thousands of resamples."""
    positive, negative = (np.bincount(ranks, weights * (labels == label)) for label in (1, 0))
    pairs = positive.sum() * negative.sum()
    return float(positive @ (negative.cumsum() - negative / 2) / pairs) if pairs else None


def classification(labels: np.ndarray, logits: np.ndarray, subjects: np.ndarray) -> dict[str, Any] | None:
    """Figures with 95% intervals from a bootstrap over `subjects`. NaN labels and logits are left out."""
    known = ~np.isnan(labels + logits)
    if not known.any():
        return None
    labels, logits, subjects = (
        labels[known],
        logits[known],
        np.unique(subjects[known], return_inverse=True)[1],
    )
    right, ranks = (logits > 0) == labels, np.unique(logits, return_inverse=True)[1]
    random, count = np.random.default_rng(0), subjects.max() + 1
    accuracies, aucs = [], []
    for _ in range(BOOTSTRAPS):
        weights = np.bincount(random.integers(count, size=count), minlength=count)[subjects]
        accuracies.append(np.average(right, weights=weights))
        aucs.append(_resampled_auc(labels, ranks, weights))
    defined = [value for value in aucs if value is not None]
    return {
        "scans": len(labels),
        "accuracy": float(right.mean()),
        "accuracy_interval": np.quantile(accuracies, [0.025, 0.975]).tolist(),
        "auc": auc(labels, logits),
        "auc_interval": np.quantile(defined, [0.025, 0.975]).tolist() if defined else None,
        "majority_rate": float(max(labels.mean(), 1 - labels.mean())),
    }


def score_report(cohort: Cohort, logits: np.ndarray, folds: np.ndarray | None = None) -> dict[str, Any]:
    """`classification` of held-out `logits`: `pooled`, `by_sex` and, given their numbers, `by_fold`."""
    subjects = subject_numbers(cohort)

    def by(names: np.ndarray | None) -> dict[str, Any]:
        groups = site_rows([] if names is None else [str(name) or None for name in names])
        return {name: classification(cohort.labels[r], logits[r], subjects[r]) for name, r in groups.items()}

    return {
        "pooled": classification(cohort.labels, logits, subjects),
        "by_sex": by(cohort.phenotype.get("sex")),
        "by_fold": by(None if folds is None else folds + 1),
    }
