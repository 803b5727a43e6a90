"""How often the headline of `cortexserve cohort` claims an effect where there is none.

python -m benchmarks.connectome_chance DATA/abide/cohort.npz [--runs 500] [--edges]

Real scans of four sites get made-up targets. Every 25 runs draw new scans, and each run shuffles the target
within sites. The functions are those that `analyse` calls, with fewer permutations.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from cortexserve.cohort import read_cohort
from models.connectome import Target
from models.connectome.covariates import terms_of
from models.connectome.fitting.offsets import site_rows
from models.connectome.fitting.sample import Sample
from models.connectome.fitting.score import fit_score
from models.connectome.qc import usable
from models.connectome.statistics.effects import find_effects
from models.connectome.statistics.permutations import Shuffles, deal_folds
from models.connectome.statistics.prediction import FOLDS, cross_validated, repeats_for
from models.connectome.tangent.space import to_tangent

PERMUTATIONS, RUNS_PER_DRAW = 199, 25
GROUPS, MEASURE = Target("made_up", ("1", "0")), Target("made_up")


def shares_of(*shares):
    def labels(site, motion, random):
        return random.permutation(np.arange(len(motion)) < round(shares[site] * len(motion)))

    return labels


def measure(site, motion, random):
    """Skewed, with each site's own mean and spread."""
    return 10 * site + (1 + 2 * site) * random.gamma(3, size=len(motion))


def follows_motion(site, motion, random):
    return np.log(motion / np.median(motion)) + 0.7 * random.normal(size=len(motion)) > 0


CASES = {
    "balanced sites": (GROUPS, shares_of(0.5, 0.5, 0.5, 0.5)),
    "unbalanced sites": (GROUPS, shares_of(0.8, 0.2, 0.7, 0.1)),
    "a measure": (MEASURE, measure),
    "groups that follow motion": (GROUPS, follows_motion),
}


def run(cohort, features, target, values, seed, edges):
    """Whether each claim was made, and the accuracy beyond the majority rate."""
    sample = Sample.of(replace(cohort, phenotype={"made_up": values}), target)
    shuffles = Shuffles(sample.sites, PERMUTATIONS, seed)
    score = fit_score(features, sample, terms_of(cohort, ["mean_fd"]), by_site=True)
    folds = deal_folds(sample.sites, FOLDS, repeats_for(len(sample)), seed)
    found = cross_validated(score, folds, shuffles)
    result = found.result()
    low, high = result["interval"]
    claims = {"p < 0.05": result["p"] < 0.05, "interval misses chance": not low <= result["chance"] <= high}
    if target.groups:
        pooled = found.accuracy(np.zeros(len(cohort), int))["pooled"]
        claims["pooled interval misses"] = not pooled["auc_interval"][0] <= 0.5 <= pooled["auc_interval"][1]
        claims["accuracy less majority"] = pooled["accuracy"] - pooled["majority_rate"]
    if edges:
        tests = find_effects(sample, ["mean_fd"], shuffles).edges
        claims |= {f"any edge's {name} < 0.05": (tests[name] < 0.05).any() for name in ("q_fdr", "p_fwe")}
    return claims


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--scans", type=int, nargs="+", default=[40, 250])
    parser.add_argument("--edges", action="store_true", help="also test every edge, which takes longer")
    options = parser.parse_args()
    everyone = read_cohort(options.cohort)
    everyone = everyone.take(usable(everyone) & np.isfinite(everyone.vectors.sum(axis=1) + everyone.mean_fd))
    sites = sorted(site_rows(everyone.sites).values(), key=len, reverse=True)[:4]
    for scans in options.scans:
        for name, (target, make) in CASES.items():
            random, claims = np.random.default_rng(scans), []
            for number in range(options.runs):
                if number % RUNS_PER_DRAW == 0:
                    drawn = [random.permutation(rows)[: (scans + n) // 4] for n, rows in enumerate(sites)]
                    cohort = everyone.take(np.concatenate(drawn))
                    features = to_tangent(cohort.vectors, np.isnan(cohort.vectors), None, None)
                values = np.concatenate(
                    [make(n, everyone.mean_fd[rows], random) for n, rows in enumerate(drawn)]
                )
                claims.append(run(cohort, features, target, values.astype(float), number, options.edges))
            shares = ", ".join(f"{key} {np.mean([one[key] for one in claims]):.1%}" for key in claims[0])
            print(f"{len(cohort)} scans, {name}: {shares}", flush=True)


if __name__ == "__main__":
    main()
