"""Shuffling people within their sites, and the p values and intervals that follow from it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

FEWEST, DEFAULT, MOST = 99, 1000, 10_000
AT_ONCE = 1000


class Shuffles(NamedTuple):
    """`number` ways to exchange people among those of the same number in `sites`."""

    sites: np.ndarray
    number: int
    seed: int

    def of(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """One value for each person to (people, shuffles), a batch at a time."""
        random = np.random.default_rng([self.seed, 1])
        for start in range(0, self.number, AT_ONCE):
            shuffled = np.tile(values, (min(AT_ONCE, self.number - start), 1))
            for site in np.unique(self.sites):
                shuffled[:, self.sites == site] = random.permuted(shuffled[:, self.sites == site], axis=1)
            yield np.ascontiguousarray(shuffled.T)


def deal_folds(strata: np.ndarray, folds: int, repeats: int, seed: int) -> np.ndarray:
    """(repeats, people): each one's fold, with every stratum spread evenly over the folds."""
    random = np.random.default_rng([seed, 2])
    orders = [np.lexsort([random.random(len(strata)), strata]) for _ in range(repeats)]
    return np.argsort(orders, axis=1) % folds


def p_values(found: np.ndarray | float, null: np.ndarray) -> np.ndarray:
    """The share of shuffles that reach each value, counting the true labels as one of them."""
    reached = len(null) - np.searchsorted(np.sort(null), found - 1e-6 * np.abs(found))
    return np.where(np.isnan(found), np.nan, (1 + reached) / (1 + len(null)))


def interval(value: float, null: np.ndarray, measure: str) -> list[float]:
    """A 95% interval for an `auc` or an `r`, as wide as the shuffles spread.

    It misses chance only where the value lies outside the middle 95% of the shuffles, and so allows for the
    refitting and the bias of cross-validation, which a bootstrap of fixed scores does not. The spread is
    carried over on the arcsine scale, where it hardly depends on the value.
    """
    ends = [np.quantile(null, 0.975, method="higher"), np.quantile(null, 0.025, method="lower")]
    chance, reach = (0.5, 0.5) if measure == "auc" else (0.0, 1.0)
    angle, *angles = np.arcsin(np.clip((np.array([value, *ends]) - chance) / reach, -1, 1))
    low, high = chance + reach * np.sin(np.clip(angle - np.array(angles), -np.pi / 2, np.pi / 2))
    return [float(min(low, value)), float(max(high, value))]
