"""Principal components of the edges, steadied by a model of how edges vary together."""

import numpy as np
import torch

from cortexserve.atlas import edge_parcels, parcel_count, to_matrices

MOST_SUBJECTS = 1000
PRIOR_WEIGHT = 0.7
PRIOR_PATTERNS = 2.5  # for each component


def principal_components(deviations: np.ndarray, width: int) -> np.ndarray:
    """Orthonormal rows (width, edges), strongest first, from centred edges (subjects, edges).

    A sample covariance of thousands of edges is mostly noise past its first components, and has none past
    the number of subjects. So it is blended with a structured one, which a dozen subjects can estimate.
    """
    count, edges = deviations.shape
    width = min(width, edges)
    deviations = deviations[np.linspace(0, count - 1, min(count, MOST_SUBJECTS)).astype(int)]
    patterns = _structured_patterns(deviations, int(PRIOR_PATTERNS * width))
    sample_weight = (1 - PRIOR_WEIGHT) / len(deviations)
    rows = np.vstack([deviations * sample_weight**0.5, patterns * PRIOR_WEIGHT**0.5])
    # SciPy's eigh and NumPy's qr hold the interpreter, which would stall the streams of a service that fits.
    axes = torch.linalg.eigh(torch.from_numpy(rows @ rows.T))[1].flip(1)[:, :width].numpy()
    components = torch.linalg.qr(torch.from_numpy(rows.T @ axes))[0].numpy().T
    return np.ascontiguousarray(components * np.where(components.sum(axis=1, keepdims=True) < 0, -1, 1), "f4")


def _structured_patterns(deviations: np.ndarray, count: int) -> np.ndarray:
    """The strongest products of two spatial modes, each scaled by its standard deviation in the subjects.

    Correlations vary as products of the parcels' signals do, so these products are nearly uncorrelated.
    """
    n_parcels = parcel_count(deviations.shape[1])
    matrices = to_matrices(deviations)
    stacked = matrices.reshape(-1, n_parcels)
    modes = np.linalg.eigh(stacked.T @ stacked)[1]
    first, second = np.triu_indices(n_parcels)
    spread = np.sqrt(np.square(modes.T @ matrices @ modes).mean(axis=0)[first, second]) + 1e-6
    best = np.argsort(-spread * np.where(first == second, 1, 2**0.5))[:count]
    scale = np.where(first == second, spread / 2, spread)[best, None]
    one, other = modes.T[first[best]], modes.T[second[best]]
    rows, columns = edge_parcels(n_parcels)
    one *= scale
    return one.take(rows, 1) * other.take(columns, 1) + one.take(columns, 1) * other.take(rows, 1)
