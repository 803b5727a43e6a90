"""The statistics of `cortexserve cohort`, as a script on nilearn and scikit-learn, and its time.

python -m benchmarks.connectome_peer COHORT.npz [--permutations 1000] [--timed 1] [--batched]

It predicts the diagnosis within sites and with motion regressed out, in 10 repeats of 5 folds, refits for
each permutation, tests every edge, and draws the clearest. It does no QC or clustering and writes no report.
Only `--timed` permutations are refitted, and the rest are extrapolated. With `--batched`, all permutations
are instead the columns of one ridge in each fold, which is the quickest way that scikit-learn offers.
"""

import argparse
import io
import time
from pathlib import Path

import numpy as np


def within_sites(labels, scores, sites):
    from sklearn.metrics import roc_auc_score

    groups = [sites == site for site in np.unique(sites)]
    pairs = [labels[rows].sum() * (1 - labels[rows]).sum() for rows in groups]
    return np.average([roc_auc_score(labels[rows], scores[rows]) for rows in groups], weights=pairs)


def out_of_fold(features, confounds, targets, splits):
    """Scores (people, columns of `targets`), averaged over the repeats."""
    from sklearn.linear_model import LinearRegression, Ridge

    scores = np.zeros(targets.shape)
    for training, held in splits:
        both = np.hstack([features, targets], dtype=np.float32)
        both -= LinearRegression().fit(confounds[training], both[training]).predict(confounds)
        cleaned, left = np.hsplit(both, [features.shape[1]])
        ridge = Ridge(1.5 * np.square(cleaned[training]).sum(axis=1).mean())
        scores[held] += (
            ridge.fit(cleaned[training], left[training]).predict(cleaned[held]).reshape(len(held), -1)
        )
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path, help="from cortexserve's write_cohort, with no missing value")
    parser.add_argument("--permutations", type=int, default=1000)
    parser.add_argument("--timed", type=int, default=1)
    parser.add_argument("--batched", action="store_true")
    options, start = parser.parse_args(), time.perf_counter()
    from nilearn.connectome import sym_matrix_to_vec
    from nilearn.mass_univariate import permuted_ols
    from nilearn.plotting import plot_connectome
    from scipy import stats
    from sklearn.model_selection import RepeatedStratifiedKFold

    from cortexserve.atlas import schaefer100, to_matrices

    data, random = np.load(options.cohort), np.random.default_rng(0)
    edges, labels, sites, motion = data["X"], data["y"], data["site"], data["mean_fd"]
    confounds = np.column_stack([sites[:, None] == np.unique(sites)[1:], motion, np.log(motion)]).astype("f4")
    values, vectors = np.linalg.eigh(to_matrices(0.8 * np.tanh(edges), 1))
    features = sym_matrix_to_vec(
        vectors * np.log(values)[:, None] @ vectors.swapaxes(1, 2), discard_diagonal=True
    )
    splits = list(RepeatedStratifiedKFold(n_splits=5, n_repeats=10, random_state=0).split(edges, sites))
    targets = np.tile(labels[:, None], 1 + (options.permutations if options.batched else options.timed))
    for site in np.unique(sites):
        targets[sites == site, 1:] = random.permuted(targets[sites == site, 1:], axis=0)

    before = time.perf_counter()
    batches = [targets] if options.batched else np.hsplit(targets, targets.shape[1])
    scores = np.hstack([out_of_fold(features, confounds, batch, splits) for batch in batches])
    found = [within_sites(truth, guess, sites) for truth, guess in zip(targets.T, scores.T, strict=True)]
    each = (time.perf_counter() - before) / len(found)

    t = permuted_ols(labels[:, None], edges, confounds, n_perm=options.permutations, random_state=0)["t"][0]
    q = stats.false_discovery_control(2 * stats.t.sf(np.abs(t), len(labels) - confounds.shape[1] - 2))
    brain = plot_connectome(to_matrices(t), schaefer100().centroids, edge_threshold="99.6%")
    brain.frame_axes.figure.savefig(io.BytesIO())
    measured, rest = time.perf_counter() - start, each * (1 + options.permutations - len(found))
    print(f"AUC within sites {found[0]:.3f}; {(q < 0.05).sum()} edges with q under 0.05")
    print(f"{measured:.1f} s measured, and {rest:.0f} s more for the permutations that were not run")


if __name__ == "__main__":
    main()
