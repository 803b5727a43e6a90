"""The tangent space as a scikit-learn transformer."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from cortexserve.atlas import atlas_for, triangle_side
from models.connectome.fitting.splits import slices
from models.connectome.networks import fill_edges
from models.connectome.tangent.fit import mean_edges
from models.connectome.tangent.space import SHRINKAGE, map_eigenvalues, mean_matrix, to_tangent

_CHECKS: dict[str, Any] = {"dtype": [np.float64, np.float32], "ensure_all_finite": "allow-nan"}


class Tangent(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Connectomes to their coordinates in the tangent space at the training connectomes' mean.

    Rows hold Fisher z in `numpy.triu_indices(n, 1)` order, as `Cohort.vectors` does, with NaN for a missing
    edge. The output has one coordinate for each edge, in that order. Each matrix is first moved toward the
    identity by `shrinkage`. `mean_` is the log-Euclidean mean of those. No site offset is removed.
    """

    def __init__(self, shrinkage: float = SHRINKAGE) -> None:
        self.shrinkage = shrinkage

    def fit(self, X: Any, y: Any = None) -> Self:
        vectors = validate_data(self, X, **_CHECKS)
        if not 0 <= self.shrinkage < 1:
            raise ValueError("shrinkage must be from 0 to below 1.")
        if not (parcels := triangle_side(vectors.shape[1])):
            raise ValueError(f"No number of parcels gives {vectors.shape[1]} edges: n give n(n − 1)/2.")
        self.mean_edges_ = mean_edges(vectors)
        self.mean_ = mean_matrix(fill_edges(vectors, self.mean_edges_, atlas_for(parcels)), self.shrinkage)
        return self

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        vectors = validate_data(self, X, reset=False, **_CHECKS)
        atlas, whitener = atlas_for(len(self.mean_)), map_eigenvalues(self.mean_, lambda values: values**-0.5)
        found = np.empty_like(vectors)
        for rows in slices(len(vectors)):
            edges, missing = fill_edges(vectors[rows], self.mean_edges_, atlas), np.isnan(vectors[rows])
            found[rows] = to_tangent(edges, missing, self.mean_, whitener, self.shrinkage)
        return found

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
