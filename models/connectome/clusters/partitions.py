"""Dividing points into clusters that share one covariance (Friedman and Rubin's criterion).

Plain k-means cuts the longest axis, which in connectomes is mean connectivity, and misses groups that are
well apart along a shorter one. This criterion does not depend on the axes' lengths.
"""

from typing import NamedTuple

import numpy as np

MOST_ROUNDS = 15


class Partition(NamedTuple):
    """`log_spread` is log(det within-cluster covariance / det total covariance): lower is tighter."""

    log_spread: float
    centres: np.ndarray
    within: np.ndarray

    def assign(self, points: np.ndarray) -> np.ndarray:
        """The nearest centre of each point, by Mahalanobis distance."""
        weights = np.linalg.solve(self.within, self.centres.T)
        return (points @ weights - (self.centres.T * weights).sum(axis=0) / 2).argmax(axis=1)


def partition(points: np.ndarray, count: int) -> Partition:
    """The better of two starts: k-means on the points, and on the axes whose tails are lightest."""
    from sklearn.cluster import KMeans

    centred = points - points.mean(axis=0)
    total = centred.T @ centred / len(points)
    floor = 1e-6 * np.trace(total) * np.eye(len(total))
    white = centred @ np.linalg.inv(np.linalg.cholesky(total + floor)).T
    light = np.linalg.eigh(white.T * np.square(white).sum(axis=1) @ white)[1][:, : count - 1]
    starts = (
        KMeans(count, n_init=2, tol=1e-2, random_state=0).fit_predict(x) for x in (points, white @ light)
    )
    best = min((_refine(points, labels, floor) for labels in starts), key=lambda found: found.log_spread)
    return best._replace(log_spread=best.log_spread - float(np.linalg.slogdet(total + floor)[1]))


def _refine(points: np.ndarray, labels: np.ndarray, floor: np.ndarray) -> Partition:
    for _ in range(MOST_ROUNDS):
        members = labels == np.flatnonzero(np.bincount(labels))[:, None]
        centres = members @ points / members.sum(axis=1, keepdims=True)
        residuals = points - members.T @ centres
        found = Partition(0.0, centres, residuals.T @ residuals / len(points) + floor)
        labels, previous = found.assign(points), labels
        if (labels == previous).all():
            break
    return found._replace(log_spread=float(np.linalg.slogdet(found.within)[1]))
