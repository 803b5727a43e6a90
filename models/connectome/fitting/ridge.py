"""Ridge regression whose label-free work is done once, so that any fold and any labels then cost little."""

import numpy as np
from scipy import linalg

from models.connectome.fitting.splits import slices

# In units of the rows' mean squared norm, so that it suits any atlas and any scale of features.
PENALTY = 1.5
ROUNDING = 1e-4


def basis_of(design: np.ndarray) -> np.ndarray:
    """Orthonormal columns with the span of `design`, whose own may repeat each other."""
    norms = np.linalg.norm(design, axis=0)
    vectors, sizes, _ = np.linalg.svd(design / np.where(norms, norms, 1), full_matrices=False)
    return vectors[:, sizes > 1e-7]


def residuals(values: np.ndarray, basis: np.ndarray) -> np.ndarray:
    return values - basis @ (basis.T @ values)


class Ridge:
    """Regresses values on `features` (rows, width), beside the columns of `design`, which have no penalty.

    A row's score is the part of its prediction that comes from its features, once what the design explains
    of them is removed. `features` must be float32, and is overwritten. Past `width` rows, time and memory
    are linear in their number.
    """

    def __init__(self, features: np.ndarray, design: np.ndarray, penalty: float = PENALTY) -> None:
        self._basis = basis = basis_of(design).astype(np.float32)
        (count, width), explained = features.shape, basis.T @ features
        for rows in slices(count, 512):
            features[rows] -= basis[rows] @ explained
        squares = np.einsum("ij,ij->i", features, features).sum(dtype=float)
        self._penalty = max(penalty * float(squares) / max(count - basis.shape[1], 1), 1e-9)
        self._features, self._wide = features, count <= width
        gram = features @ features.T if self._wide else features.T @ features
        gram[np.diag_indices(len(gram))] += self._penalty
        root = linalg.cholesky(gram.T, lower=True, overwrite_a=True, check_finite=False)
        self._whitener = linalg.lapack.strtri(root, lower=True, overwrite_c=True)[0]
        if self._wide:  # The matrix that takes values to what the features fit of them.
            self._hat = np.eye(count, dtype=np.float32) - self._penalty * (self._whitener.T @ self._whitener)
        else:  # That matrix is now features @ features.T, and is never formed whole.
            for rows in slices(count, 512):
                features[rows] = features[rows] @ self._whitener.T

    def weights(self, values: np.ndarray) -> np.ndarray:
        """One for each feature, fitted on all rows."""
        values = residuals(values, self._basis).astype(np.float32)
        if self._wide:
            return values @ self._whitener.T @ self._whitener @ self._features
        return values @ self._features @ self._whitener

    def leave_one_out(self, values: np.ndarray) -> np.ndarray:
        """Each row's score from a fit on all other rows."""
        plain, full = self._errors(values)
        room = 1 - np.square(self._basis).sum(axis=1)
        hat = self._hat.diagonal() if self._wide else np.einsum("ij,ij->i", self._features, self._features)
        alone = room < ROUNDING
        return np.where(alone, 0, plain / (room + alone) - full / (room - hat + alone))

    def held_out(self, values: np.ndarray, repeats: np.ndarray) -> list[np.ndarray]:
        """For each repeat's fold numbers, every row's scores from a fit on the other folds.

        `values` is (rows, problems). A linear fit's errors on a fold that is left out follow from its errors
        with the fold left in, so this equals refitting the design and the weights for each fold and problem.
        """
        plain, full = self._errors(values)
        found = [np.empty_like(plain) for _ in repeats]
        for scores, folds in zip(found, repeats, strict=True):
            for fold in np.unique(folds):
                rows = np.flatnonzero(folds == fold)
                axes, sizes, _ = np.linalg.svd(self._basis[rows], full_matrices=False)
                # The other folds say nothing of a site or level that lies wholly in this one.
                shares = np.where(sizes**2 > 1 - ROUNDING, 0, sizes**2)
                room = np.eye(len(rows), dtype=np.float32) - (axes * shares) @ axes.T
                own = None if self._wide else self._features[rows]
                room -= self._hat[np.ix_(rows, rows)] if own is None else own @ own.T
                by_design = plain[rows] + (axes * (shares / (1 - shares))) @ (axes.T @ plain[rows])
                scores[rows] = by_design - np.linalg.inv(room) @ full[rows]
        return found

    def _errors(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What the design leaves of the values, and what the features then leave."""
        plain = residuals((values - values.mean(axis=0)).astype(np.float32), self._basis)
        fitted = self._hat @ plain if self._wide else self._features @ (self._features.T @ plain)
        return plain, plain - fitted
