"""`networks`, the built-in: parcel strengths and network-block means, with nothing learnt."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from scipy import sparse

from cortexserve.atlas import Atlas, edge_parcels
from models.connectome.base import ConnectomeModel, Output

# Round figures for resting-state Fisher z. They only say where site offsets move a site to.
BETWEEN_NETWORKS, WITHIN_NETWORK = 0.3, 0.5


class Networks(ConnectomeModel):
    """Embeds as each parcel's mean edge, then each block's; reconstructs from them by least squares."""

    name = "networks"

    def __init__(self, atlas: Atlas) -> None:
        rows, columns = edge_parcels(atlas.n_parcels)
        networks = np.array(atlas.networks)
        typical = np.where(networks[rows] == networks[columns], WITHIN_NETWORK, BETWEEN_NETWORKS)
        super().__init__(atlas, typical[None].astype(np.float32))
        self.fingerprint = f"networks-1-{atlas.name}"
        self._terms = _terms(atlas)
        self._inverse = np.linalg.pinv((self._terms.T @ self._terms).toarray(), rtol=1e-9, hermitian=True)
        self.embedding_width = len(self._inverse)

    def features(self, vectors: np.ndarray) -> np.ndarray:
        return fill_edges(vectors, self.centre[0], self.atlas)[:, None]

    def run(self, features: np.ndarray) -> Output:
        sums = features[:, 0] @ self._terms
        reconstructions = sums @ self._inverse @ self._terms.T
        embeddings = sums / self._terms.sum(axis=0)
        return Output(embeddings.astype(np.float32), reconstructions.astype(np.float32), None)


def fill_edges(vectors: np.ndarray, mean: np.ndarray, atlas: Atlas) -> np.ndarray:
    """A copy with each NaN replaced by `mean` plus the subject's own level, parcel and block terms."""
    filled = vectors.astype(np.float32)
    for vector in filled:
        missing = np.isnan(vector)
        if not missing.any():
            continue
        terms = _terms(atlas)
        seen, deviations = terms[~missing], (vector - mean)[~missing]
        level = deviations.mean() if len(deviations) else 0.0
        # The penalty leaves at zero the term of a parcel that has no edge to estimate it from.
        gram = (seen.T @ seen).toarray() + np.eye(terms.shape[1])
        weights = np.linalg.solve(gram, seen.T @ (deviations - level))
        vector[missing] = mean[missing] + level + terms[missing] @ weights
    return filled


def group_pairs(groups: Sequence[Any]) -> tuple[list[tuple[Any, Any]], np.ndarray]:
    """From each parcel's group, the pairs that some edge joins, and each edge's number among them."""
    names = list(dict.fromkeys(groups))
    numbers = np.array([names.index(group) for group in groups])
    first, second = np.sort(numbers[np.array(edge_parcels(len(groups)))], axis=0)
    codes, pair_of_edge = np.unique(first * len(names) + second, return_inverse=True)
    return [(names[code // len(names)], names[code % len(names)]) for code in codes], pair_of_edge


@cache
def _terms(atlas: Atlas) -> sparse.csr_array:
    """(edges, parcels + blocks), 1 where an edge belongs. A block joins two networks, hemispheres apart."""
    rows, columns = edge_parcels(atlas.n_parcels)
    on_right = [name[:3] == "RH_" for name in atlas.parcels]
    _, blocks = group_pairs(list(zip(on_right, atlas.networks, strict=True)))
    terms = np.concatenate([rows, columns, atlas.n_parcels + blocks])
    return sparse.csr_array((np.ones(len(terms)), (np.tile(np.arange(len(rows)), 3), terms)))
