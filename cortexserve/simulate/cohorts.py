"""Simulated resting-state cohorts, with a known truth to test against."""

import numpy as np

from cortexserve.atlas import Atlas, atlas_for, to_matrices, to_vectors
from cortexserve.cohort import Cohort
from cortexserve.errors import InputError

SCAN_LENGTHS = (180, 240, 150, 300, 200, 120)


def planted_edges(parcels: int = 100) -> np.ndarray:
    """The positions in a vector of the edges that are stronger in ASD. They share no parcel.

    They do not depend on a cohort's seed, so a model fitted on one cohort can be scored on another.
    """
    pairs = np.random.default_rng(2018).permutation(parcels)[: 2 * min(20, parcels // 2)].reshape(-1, 2)
    planted = np.zeros((parcels, parcels), bool)
    planted[pairs[:, 0], pairs[:, 1]] = planted[pairs[:, 1], pairs[:, 0]] = True
    return np.flatnonzero(to_vectors(planted))


def simulate_cohort(
    subjects: int = 200,
    sites: int = 4,
    seed: int = 0,
    effect: float = 0.08,
    subtypes: int = 1,
    *,
    site_effect: float = 0.2,
    subtype_effect: float = 0.4,
    parcels: int = 100,
) -> Cohort:
    """Connectomes correlated from simulated time series, so each is positive definite.

    `effect` is the covariance that ASD adds to each of `planted_edges`; parcels have a variance near 1.
    `site_effect` and `subtype_effect` scale signals that all subjects of a site or subtype share. Head motion
    adds covariance between near parcels. Diagnosis is balanced within each site, and unrelated to motion,
    age, sex and the phenotype column `subtype`.
    """
    if min(subjects, sites, subtypes) < 1 or parcels < 4 or seed < 0:
        raise InputError("Simulate at least 1 subject, site and subtype and 4 parcels, with a seed from 0.")
    generator = np.random.default_rng(seed)
    shared, nearness, networks = _anatomy(atlas_for(parcels))
    planted = np.zeros(parcels * (parcels - 1) // 2)
    planted[planted_edges(parcels)] = effect
    diagnosis = to_matrices(planted)
    # Everyone gets this variance, so the covariance is positive definite and only the planted edges differ.
    shared = shared + np.diag(np.abs(diagnosis).sum(axis=1))

    site = np.arange(subjects) % sites
    labels = np.arange(subjects) // sites % 2
    subtype = generator.permutation(subjects) % subtypes
    mean_fd = generator.lognormal(np.log(0.1), 0.6, subjects)
    lengths = np.array([max(SCAN_LENGTHS[number % len(SCAN_LENGTHS)], parcels + 20) for number in site])
    site_signals = site_effect * generator.standard_normal((sites, parcels, 3))
    subtype_signals = subtype_effect * (subtypes > 1) * generator.standard_normal((subtypes, parcels, 1))

    vectors = np.empty((subjects, len(planted)), np.float32)
    for row in range(subjects):
        signals = np.hstack(
            [
                generator.normal(0.45, 0.07) + 0.08 * generator.standard_normal((parcels, 1)),
                networks * generator.normal(0.45, 0.06, networks.shape[1]),
                0.12 * generator.standard_normal((parcels, 4)),
                site_signals[site[row]],
                subtype_signals[subtype[row]],
            ]
        )
        covariance = shared + signals @ signals.T + labels[row] * diagnosis + 0.5 * mean_fd[row] * nearness
        series = np.linalg.cholesky(covariance) @ generator.standard_normal((parcels, lengths[row]))
        vectors[row] = np.arctanh(to_vectors(np.asarray(np.corrcoef(series))))

    return Cohort(
        ids=[f"sub-{number:04d}" for number in range(1, subjects + 1)],
        vectors=vectors,
        read_as=["simulated"] * subjects,
        labels=labels,
        sites=[f"site-{number + 1}" for number in site],
        n_timepoints=lengths,
        mean_fd=mean_fd,
        phenotype={
            "age": generator.uniform(7, 40, subjects).round(1),
            "sex": np.where(generator.random(subjects) < 0.7, "M", "F"),
            "subtype": np.char.add("subtype-", (subtype + 1).astype(str)),
        },
    )


def _anatomy(atlas: Atlas) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The covariance that everyone shares, the parcels' nearness, and their networks as 0/1 columns."""
    centroids = atlas.centroids
    if centroids is None:
        centroids = np.random.default_rng(0).uniform(-60, 60, (atlas.n_parcels, 3))
    mirrored = np.column_stack([np.abs(centroids[:, 0]), centroids[:, 1:]])
    nearness = np.exp(-np.linalg.norm(mirrored[:, None] - mirrored, axis=-1) / 30)
    networks = np.array(atlas.networks)[:, None] == np.unique(atlas.networks)
    return 0.3 * nearness + 0.2 * np.eye(atlas.n_parcels), nearness, networks
