"""The target's effect on each edge and each pair of networks, adjusted for site and covariates."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from models.connectome.covariates import terms_of, unknown
from models.connectome.fitting.ridge import basis_of, residuals
from models.connectome.fitting.sample import Sample, means
from models.connectome.fitting.splits import slices
from models.connectome.networks import group_pairs
from models.connectome.qc.faults import without_flat_parcels
from models.connectome.statistics.permutations import Shuffles, p_values

FEWEST_FREEDOM = 3
COLUMNS = ("effect", "effect_low", "effect_high", "effect_size", "t", "p", "q_fdr", "p_fwe", "people")


@dataclass(frozen=True)
class Effects:
    """Each of COLUMNS for every edge, and for every one of the `pairs` of networks.

    `effect` is in Fisher z: the case group less the controls, or the change for one unit of a measure.
    `effect_size` is Cohen's d, or for a measure the partial r. `p` is the two-sided t test's, `q_fdr` is
    Benjamini and Hochberg's, and `p_fwe` is from the largest |t| under each shuffle.
    """

    edges: dict[str, np.ndarray]
    networks: dict[str, np.ndarray]
    pairs: list[tuple[str, str]]


def adjusting_basis(sample: Sample, covariates: Sequence[str]) -> np.ndarray:
    """The span of the sites and covariates. People with no value for one get a mean of their own."""
    gaps = [sample.mean(unknown(sample.cohort, name).astype(float)) for name in covariates]
    return basis_of(np.column_stack([sample.design(terms_of(sample.cohort, covariates)), *gaps]))


def find_effects(sample: Sample, covariates: Sequence[str], shuffles: Shuffles) -> Effects:
    """Least squares on each person's mean edges. Someone whose edge is missing is left out of that edge."""
    vectors, basis = sample.cohort.vectors, adjusting_basis(sample, covariates)
    edges = np.empty((len(sample), vectors.shape[1]), np.float32)
    for people in slices(len(sample), 256):
        scans = (sample.person >= people.start) & (sample.person < people.stop)
        edges[people] = means(without_flat_parcels(vectors[scans]), sample.person[scans] - people.start)
    pairs, pair_of_edge = group_pairs(sample.cohort.atlas.networks)
    blocks = np.vstack([means(edges[rows].T, pair_of_edge).T for rows in slices(len(edges), 256)])
    return Effects(_test(edges, sample, basis, shuffles), _test(blocks, sample, basis, shuffles), pairs)


def _test(data: np.ndarray, sample: Sample, basis: np.ndarray, shuffles: Shuffles) -> dict[str, np.ndarray]:
    from scipy import stats

    seen, values = ~np.isnan(data), residuals(sample.values, basis)
    r, norm, spread, freedom = _correlate(data, seen, values, basis)
    t = t_of(r, freedom)
    effect, deviation = r * norm / spread, norm * np.sqrt((1 - r**2) / freedom)
    margin = stats.t.ppf(0.975, freedom) * deviation / spread
    p, q, tested = 2 * stats.t.sf(np.abs(t), freedom), np.full(len(t), np.nan), ~np.isnan(t)
    q[tested] = stats.false_discovery_control(p[tested])
    largest = [_largest_t(data, seen, freedom, residuals(batch, basis)) for batch in shuffles.of(values)]
    size = effect / np.maximum(deviation, 1e-12) if sample.target.groups else r
    family_wise = p_values(np.abs(t), np.concatenate(largest))
    found = effect, effect - margin, effect + margin, size, t, p, q, family_wise, seen.sum(axis=0)
    return dict(zip(COLUMNS, found, strict=True))


def _correlate(data: np.ndarray, seen: np.ndarray, values: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Each column's partial r with `values`, the norms of both, and its freedom; NaN if untestable.

    `data` is left holding its residuals at length 1, with 0 where it was missing.
    """
    alike = defaultdict(list)
    for column, pattern in enumerate(np.ascontiguousarray(np.packbits(seen, axis=0).T)):
        alike[pattern.tobytes()].append(column)
    found = np.full((4, data.shape[1]), np.nan)
    for columns in alike.values():
        present = seen[:, columns[:1]]
        absent = basis[~present[:, 0]]
        sizes, axes = np.linalg.eigh(np.eye(basis.shape[1]) - absent.T @ absent)
        kept = sizes > 1e-8
        inverse, freedom = axes[:, kept] / sizes[kept] @ axes[:, kept].T, present.sum() - kept.sum() - 1
        for part in (columns[some] for some in slices(len(columns), 512)):
            both = np.where(present, np.column_stack([values, data[:, part]]), 0)
            both -= present * (basis @ (inverse @ (basis.T @ both)))
            norms = np.linalg.norm(both, axis=0)
            varies = norms[1:] > 1e-6 * len(both) ** 0.5
            varies &= freedom >= FEWEST_FREEDOM and norms[0] > 1e-6 * np.linalg.norm(values)
            both /= np.maximum(norms, 1e-300)
            data[:, part] = both[:, 1:] * varies
            r = (both[:, 0] @ both[:, 1:]).clip(-1, 1)
            found[:, part] = np.where(varies, np.broadcast_arrays(r, norms[1:], norms[0], freedom), np.nan)
    return found


def _largest_t(units: np.ndarray, seen: np.ndarray, freedom: np.ndarray, shuffled: np.ndarray) -> np.ndarray:
    """For each column of `shuffled`, the largest |t| among the columns of `units`."""
    shuffled = (shuffled / np.maximum(np.linalg.norm(shuffled, axis=0), 1e-300)).astype(np.float32)
    squares, largest = np.square(shuffled), np.zeros(shuffled.shape[1])
    for columns in slices(units.shape[1], 1024):
        r, gappy = units[:, columns].T @ shuffled, ~seen[:, columns].all(axis=0)
        r[gappy] /= np.sqrt(seen[:, columns][:, gappy].T.astype(np.float32) @ squares + 1e-12)
        t = t_of(r, np.nan_to_num(freedom[columns, None]).astype(np.float32))
        largest = np.maximum(largest, np.abs(t).max(axis=0))
    return largest


def t_of(r: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    return r * np.sqrt(freedom / np.maximum(1 - r**2, 1e-12))
