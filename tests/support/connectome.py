"""Faults to inject into connectomes, shared by the tests and the benchmarks."""

from dataclasses import replace

import numpy as np

from cortexserve.atlas import parcel_count, to_matrices, to_vectors

RESAVED = {
    "as they were": lambda z: z,
    "float16": lambda z: z.astype(np.float16),
    "r in float16": lambda z: np.arctanh(np.tanh(z).clip(-0.999, 0.999).astype(np.float16).astype(float)),
    "r to three decimals": lambda z: np.arctanh(np.tanh(z).round(3).clip(-0.999, 0.999)),
    "r to two decimals": lambda z: np.arctanh(np.tanh(z).round(2).clip(-0.999, 0.999)),
    "r taken for z": np.tanh,
}


def of_format_1(arrays):
    """A QC reference or a site, with only the entries that the first release wrote."""
    return {
        name: array for name, array in arrays.items() if not name.startswith(("detail", "volume", "digest"))
    }


def partial(cohort):
    """Partial correlations, from slightly shrunk matrices."""
    inverse = np.linalg.inv(to_matrices(0.9 * np.tanh(np.nan_to_num(cohort.vectors).astype(float)), 1))
    scale = np.sqrt(np.abs(np.diagonal(inverse, axis1=1, axis2=2)))
    correlations = -to_vectors(inverse / scale[:, :, None] / scale[:, None])
    return replace(cohort, vectors=np.arctanh(correlations.clip(-0.999, 0.999)).astype(np.float32))


def with_parcel(cohort, edges, seed=0):
    """Give a random parcel of each subject `edges(correlations, time points, generator)`, and say which."""
    random = np.random.default_rng(seed)
    matrices = to_matrices(np.nan_to_num(cohort.vectors))
    parcels = random.integers(matrices.shape[1], size=len(cohort))
    for matrix, parcel, length in zip(matrices, parcels, cohort.n_timepoints, strict=True):
        correlations = np.tanh(matrix) + np.eye(len(matrix))
        matrix[parcel] = matrix[:, parcel] = edges(correlations, int(length), random)
    return replace(cohort, vectors=np.where(np.isnan(cohort.vectors), np.nan, to_vectors(matrices))), parcels


def zeros(correlations, length, random):
    return 0


def missing(correlations, length, random):
    return np.nan


def white_noise(correlations, length, random):
    """The edges of a white time series with series that have these correlations."""
    values, vectors = np.linalg.eigh(correlations)
    return vectors @ (np.sqrt(values.clip(0)) * random.normal(size=len(values))) / length**0.5


def filtered_noise(correlations, length, random):
    """0.01 to 0.1 Hz at a TR of 2 s keeps 36% of the degrees of freedom."""
    return white_noise(correlations, 0.36 * length, random)


def random_edges(correlations, length, random):
    """Independent values of the same size as the subject's other edges."""
    return random.choice(np.arctanh(to_vectors(correlations).clip(-0.999, 0.999)), len(correlations))


def permuted(cohort, seed=0):
    return replace(cohort, vectors=np.random.default_rng(seed).permuted(cohort.vectors, axis=1))


def other_atlas(cohort, seed=0):
    """Sound connectomes of parcels that are not the model's: the same ones, renumbered."""
    order = np.random.default_rng(seed).permutation(parcel_count(cohort.vectors.shape[1]))
    return replace(cohort, vectors=to_vectors(to_matrices(cohort.vectors)[:, order][:, :, order]))


def global_signal_regressed(cohort):
    """What regressing the mean of the parcels' z-scored series out of each does to their correlations."""
    matrices = to_matrices(np.tanh(np.nan_to_num(cohort.vectors).astype(float)), 1)
    shared = matrices.mean(axis=2)
    matrices -= shared[:, :, None] * shared[:, None] / shared.mean(axis=1)[:, None, None]
    scale = np.sqrt(np.diagonal(matrices, axis1=1, axis2=2))
    correlations = to_vectors(matrices / scale[:, :, None] / scale[:, None])
    return replace(cohort, vectors=np.arctanh(correlations.clip(-0.999, 0.999)).astype(np.float32))


def with_missing_edges(cohort, share, seed=0):
    gone = np.random.default_rng(seed).random(cohort.vectors.shape) < share
    return replace(cohort, vectors=np.where(gone, np.nan, cohort.vectors))


def at_site(cohort, name):
    return replace(cohort, sites=[name] * len(cohort))


def logits(assessments):
    return np.array([assessment.logit for assessment in assessments], float)


def flagged(assessments, flag):
    return np.array([flag in assessment.flags for assessment in assessments])
