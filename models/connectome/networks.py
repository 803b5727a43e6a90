"""`networks`, the built-in: parcel strengths and network-block means, with nothing learnt."""

from functools import cache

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


@cache
def _terms(atlas: Atlas) -> sparse.csr_array:
    """(edges, parcels + blocks), 1 where an edge belongs. A block joins two networks, hemispheres apart."""
    rows, columns = edge_parcels(atlas.n_parcels)
    names = [
        (name[:3] == "RH_", network) for name, network in zip(atlas.parcels, atlas.networks, strict=True)
    ]
    order = list(dict.fromkeys(names))
    groups = np.array([order.index(name) for name in names])
    pairs = np.sort([groups[rows], groups[columns]], axis=0)
    blocks = np.unique(pairs[0] * len(order) + pairs[1], return_inverse=True)[1]
    terms = np.concatenate([rows, columns, atlas.n_parcels + blocks])
    return sparse.csr_array((np.ones(len(terms)), (np.tile(np.arange(len(rows)), 3), terms)))
