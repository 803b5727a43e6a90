"""A linear score for a target: the ridge, scaled to log-odds or to the measure's own units."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from models.connectome.base import ConnectomeModel
from models.connectome.covariates import Term, code, slopes_within
from models.connectome.fitting.ridge import Ridge
from models.connectome.fitting.sample import Sample, site_lines

# A negative slope is chance. The bound keeps the ridge's ranking, with predictions at the base rate.
LEAST_SLOPE = 0.01


class Score(NamedTuple):
    """`slope` and `bias` turn the ridge's scores into a model's outputs.

    `sites` numbers the people's sites, or is 0 for all if no site's mean was removed.
    """

    sample: Sample
    ridge: Ridge
    sites: np.ndarray
    slope: float
    bias: float

    def weights(self) -> np.ndarray:
        return np.float32(self.slope) * self.ridge.weights(self.sample.values - self.sample.values.mean())


def fit_score(features: np.ndarray, sample: Sample, terms: Sequence[Term], by_site: bool) -> Score:
    """From (scans, width). The scaling comes from each person's score by a fit on all the others."""
    ridge = Ridge(sample.mean(features), sample.design(terms, by_site))
    scores, sites = ridge.leave_one_out(sample.values).astype(float), sample.sites * by_site
    if sample.target.groups:
        return Score(sample, ridge, sites, *_platt(scores, sample.values))
    levels, spreads = (line[sites, 0] for line in site_lines(sample.values[:, None], sites))
    scores *= spreads
    slope = scores @ (sample.values - levels) / max(scores @ scores, 1e-300)
    return Score(sample, ridge, sites, max(float(slope), LEAST_SLOPE), float(sample.values.mean()))


def fit_adjustments(
    model: ConnectomeModel, logits: np.ndarray, sample: Sample, terms: Sequence[Term], by_site: bool
) -> None:
    """Give a model what `adjust` needs, from its `logits` of the training scans."""
    model.target, sites = sample.target, sample.sites * by_site
    slopes = slopes_within(sample.mean(logits.astype(float)), sample.mean(code(sample.cohort, terms)), sites)
    model.covariates = [term._replace(slope=float(slope)) for term, slope in zip(terms, slopes, strict=True)]
    if by_site and not sample.target.groups:
        levels, spreads = (line[:, 0] for line in site_lines(sample.values[:, None], sites))
        for name, level, spread in zip(sample.site_names, levels, spreads, strict=False):
            if name in model.sites:
                model.sites[name]["line"] = np.array([spread, level - spread * sample.values.mean()])


def _platt(scores: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    from scipy.optimize import minimize

    scale, signs = float(scores.std()) + 1e-12, 2 * labels - 1

    def loss(line: np.ndarray) -> float:
        return np.logaddexp(0, -signs * (line[0] * scores / scale + line[1])).sum() + line[0] ** 2 / 2

    slope, bias = minimize(loss, [1.0, 0.0], bounds=[(LEAST_SLOPE, None), (None, None)]).x
    return float(slope / scale), float(bias)
