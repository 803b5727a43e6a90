"""How well a target is predicted within sites, against chance, against nuisances, and beside motion."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from models.connectome.accuracy import finite, score_report, within_sites
from models.connectome.covariates import MOTION, code, terms_of
from models.connectome.fitting.ridge import basis_of, residuals
from models.connectome.fitting.sample import Sample, site_lines
from models.connectome.fitting.score import Score
from models.connectome.statistics.effects import t_of
from models.connectome.statistics.permutations import Shuffles, deal_folds, interval, p_values
from models.connectome.target import find_column

FOLDS, MOST_REPEATS, FEWEST_REPEATS = 5, 10, 2
# The draw of the folds matters less as people are added, so repeats stop once this many have been scored.
ENOUGH_SCORED = 20_000
NUISANCES = ("age", "sex", MOTION)
STILL, RESTLESS = 0.1, 0.2  # mean FD in mm
FEWEST_WITH_MOTION = 10

# The scores that shuffled values (people, shuffles) would have got.
Refit = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Prediction:
    """For each person, the `scores` that the headline measures and the `logits` that they amount to.

    `value` is NaN if the target varies within no site. `null` holds the measure under each shuffle.
    """

    sample: Sample
    scores: np.ndarray
    logits: np.ndarray
    value: float
    null: np.ndarray

    def result(self) -> dict[str, Any] | None:
        if np.isnan(self.value):
            return None
        measure = self.sample.target.measure
        return {
            "measure": measure,
            "value": self.value,
            "p": float(p_values(self.value, self.null)),
            "interval": interval(self.value, self.null, measure),
            "chance": 0.5 if measure == "auc" else 0.0,
            "people": len(self.sample),
            "permutations": len(self.null),
        }

    def accuracy(self, folds: np.ndarray | None) -> dict[str, Any]:
        """`score_report`, given each scan's fold if there was a fit."""
        sample = self.sample
        logits = np.where(sample.person >= 0, self.logits[sample.person], np.nan)
        report = score_report(sample.cohort, logits, folds, sample.target)
        if len(self.null) and (ends := report["pooled"].get("auc_interval")):
            # Only the shuffles show how far below chance a small sample's AUC tends to fall.
            low, high = interval(report["pooled"]["auc"], self.null, "auc")
            ends[:] = min(ends[0], low), max(ends[1], high)
        return report


def repeats_for(people: int) -> int:
    return int(np.clip(ENOUGH_SCORED // people, FEWEST_REPEATS, MOST_REPEATS))


def cross_validated(score: Score, repeats: np.ndarray, shuffles: Shuffles) -> Prediction:
    """Scores out of fold, averaged over `repeats` of the folds, and the same refitted for each shuffle.

    The folds must not depend on the target, or they would suit the true labels better than shuffled ones.
    """
    sample = score.sample

    def scores_of(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = score.ridge.held_out(values, repeats)
        levels = np.zeros_like(found[0], values.dtype)
        for scores, folds in zip(found, () if sample.target.groups else repeats, strict=False):
            for fold in np.unique(folds):
                held = folds == fold
                level, spread = site_lines(values, np.where(held, -1, score.sites))
                sites = np.minimum(score.sites[held], len(level) - 1)
                levels[held] += level[sites]
                scores[held] *= spread[sites]
        return sum(found[1:], found[0]) / len(repeats), levels / len(repeats)

    scores, levels = (found[:, 0].astype(float) for found in scores_of(sample.values[:, None]))
    logits = score.slope * scores + (score.bias if sample.target.groups else levels)
    return tested(sample, scores, logits, shuffles, lambda values: scores_of(values)[0])


def tested(
    sample: Sample, scores: np.ndarray, logits: np.ndarray, shuffles: Shuffles, scores_of: Refit
) -> Prediction:
    measure = sample.target.measure
    value = float(within_sites(sample.values[:, None], scores[:, None], sample.sites, measure)[0])
    batches = () if np.isnan(value) else shuffles.of(sample.values)
    null = [within_sites(values, scores_of(values), sample.sites, measure) for values in batches]
    return Prediction(sample, scores, logits, value, np.concatenate([[], *null]))


def baselines(found: Prediction, covariates: list[str], seed: int) -> list[dict[str, Any]]:
    """What the connectome gives, and what site and each nuisance give without it, by least squares.

    Each is out of fold, `within_sites` and `pooled` over all people.
    """
    sample, measure = found.sample, found.sample.target.measure
    cohort, everyone = sample.cohort, np.zeros(len(sample), int)

    def row(predictors: str, part: np.ndarray, whole: np.ndarray) -> dict[str, Any]:
        within = finite(within_sites(sample.values[:, None], part, sample.sites, measure).mean())
        pooled = finite(within_sites(sample.values[:, None], whole, everyone, measure).mean())
        return {"predictors": predictors, "within_sites": within, "pooled": pooled}

    own = find_column(cohort, sample.target.name)
    names = [name for name in dict.fromkeys([*NUISANCES, *covariates]) if name != own]
    coded = {name: sample.mean(code(cohort, terms_of(cohort, [name]))) for name in names}
    coded = {name: columns for name, columns in coded.items() if np.ptp(columns, axis=0).any()}
    several_sites = len(set(sample.sites)) > 1
    sets = [["site"]] * several_sites + [[name] for name in coded]
    sets += [[name for (name,) in sets]] * (len(sets) > 1)
    strata = sample.sites * 2 + (sample.values if sample.target.groups else 0)
    repeats = deal_folds(strata, FOLDS, repeats_for(len(sample)), seed)
    rows = [row("connectome", found.scores[:, None], found.logits[:, None])]
    for chosen in sets:
        columns = np.hstack([np.empty((len(sample), 0)), *(coded[name] for name in chosen if name != "site")])
        part, whole = _least_squares(sample.shares, columns, sample.values, repeats)
        if "site" not in chosen:
            whole = _least_squares(np.ones((len(sample), 1)), columns, sample.values, repeats)[1]
        rows.append(row(" + ".join(chosen), part, whole))
    return rows


def _least_squares(
    levels: np.ndarray, columns: np.ndarray, values: np.ndarray, repeats: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Predictions out of fold (people, repeats): the part from `columns`, and the whole with `levels`."""
    design, values = np.hstack([levels, columns / (columns.std(axis=0) + 1e-300)]), values - values.mean()
    part, whole = np.zeros((2, *repeats.T.shape))
    gram, moments, first = design.T @ design, design.T @ values, levels.shape[1]
    for repeat, folds in enumerate(repeats):
        for fold in np.unique(folds):
            held = folds == fold
            own = design[held]
            weights = np.linalg.lstsq(gram - own.T @ own, moments - own.T @ values[held], rcond=1e-9)[0]
            part[held, repeat], whole[held, repeat] = own[:, first:] @ weights[first:], own @ weights
    return part, whole


def motion_dependence(found: Prediction) -> dict[str, Any] | None:
    """The rank correlation of the score with mean FD among people of the same site and target.

    For groups, also the share of the still and of the restless controls who are predicted to be cases.
    """
    from scipy import stats

    sample = found.sample
    motion = sample.mean(sample.cohort.mean_fd)
    known = np.isfinite(motion)
    if known.sum() < FEWEST_WITH_MOTION or find_column(sample.cohort, sample.target.name) == MOTION:
        return None
    basis = basis_of(np.column_stack([sample.shares, sample.values])[known])
    ranks = residuals(stats.rankdata(np.column_stack([motion, found.scores])[known], axis=0), basis)
    freedom, norms = known.sum() - basis.shape[1] - 1, np.linalg.norm(ranks, axis=0)
    if freedom < 3 or norms.min() < 1e-6:
        return None
    r = ranks[:, 0] @ ranks[:, 1] / norms.prod()
    p = float(2 * stats.t.sf(abs(t_of(r, freedom)), freedom))
    controls = {}
    for name, moved in {"still": motion < STILL, "restless": motion > RESTLESS}.items():
        if sample.target.groups and (chosen := moved & (sample.values == 0)).any():
            as_case = found.logits[chosen] > 0
            controls[name] = {"people": len(as_case), "as_case": float(as_case.mean())}
    return {"r": float(r), "p": p, "people": int(known.sum()), "controls": controls}
