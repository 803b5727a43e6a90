"""One subject's matrix or time series as Fisher z edges, still in the parcel order that it came in.

Each refusal is worded to follow "Subject 3: ".
"""

import numpy as np

from cortexserve.atlas import edge_parcels, to_matrices, to_vectors
from cortexserve.errors import InputError

LARGEST_R = 0.999
LARGEST_Z = 20  # arctanh of the last float64 below 1 is 18.7
LARGEST_SIGNAL = 1e15
ROUNDING = 2e-3
FEWEST_TIMEPOINTS = 10
Z_OF_ONE, BY_NAME = "its diagonal is the z of 1", "as its name says"


def fisher_z(edges: np.ndarray, values: str) -> np.ndarray:
    """Edges given as `values`, "r" or "z", as float32 z. What no correlation can be is refused."""
    largest = np.fmax.reduce(np.abs(edges), axis=None, initial=0)
    if largest > LARGEST_Z:
        raise InputError(
            f"An edge is infinite or beyond ±{LARGEST_Z}, so it is neither r nor z. Give correlations, "
            "with null or NaN for a missing edge.",
            "bad_values",
        )
    if values == "z":
        return edges.astype(np.float32)
    if largest > 1 + ROUNDING:
        raise InputError(
            "An edge is beyond ±1, so these are not r. If they are z, set",
            "bad_values",
            option="values",
            value="z",
        )
    return np.arctanh(np.clip(edges, -LARGEST_R, LARGEST_R)).astype(np.float32)


def _is_blank(triangle: np.ndarray) -> bool:
    return not (np.abs(triangle) > 0).any()


def symmetric_edges(matrix: np.ndarray) -> np.ndarray | None:
    """The edges of a matrix that is symmetric or has only one triangle filled; None for any other."""
    upper, lower = to_vectors(matrix), to_vectors(matrix.T)
    with np.errstate(invalid="ignore", over="ignore"):
        difference = np.abs(upper - lower)
    if difference.max(initial=0) <= ROUNDING or _is_blank(lower):
        return upper
    if _is_blank(upper):
        return lower
    if (difference > ROUNDING).any():
        return None
    return np.where(np.isnan(lower) & np.isfinite(upper), np.nan, np.where(np.isinf(lower), lower, upper))


def with_both_triangles(matrix: np.ndarray) -> np.ndarray:
    """A lone triangle, mirrored so that its parcels can be moved. Any other matrix stays as it is."""
    for lower in (matrix, matrix.T):
        if _is_blank(to_vectors(lower)):
            return np.where(np.tri(len(lower), dtype=bool), lower, lower.T)
    return matrix


def from_matrix(matrix: np.ndarray, values: str | None, hint: str | None = None) -> tuple[np.ndarray, str]:
    """A square matrix's edges, and how its values were read. `hint` is what its name says they are."""
    edges = symmetric_edges(matrix)
    if edges is None:
        raise InputError(
            "The matrix is not symmetric. Give a correlation matrix with its rows and columns in one order.",
            "asymmetric",
        )
    shown, reason = _values_of(matrix, edges)
    if values and reason != Z_OF_ONE:
        shown, reason = values, "as told"
    elif hint and not shown:
        shown, reason = hint, BY_NAME
    if not shown:
        fisher_z(edges, "z")  # Impossible values are the more useful thing to report.
        raise InputError(
            f"{reason}. Say which it holds with", "ambiguous_values", option="values", value=["r", "z"]
        )
    return fisher_z(edges, shown), f"matrix of {describe_values(shown)} ({reason})"


def describe_values(values: str) -> str:
    return "r, converted to Fisher z" if values == "r" else "Fisher z"


def is_beyond_one(edges: np.ndarray) -> bool:
    return bool((np.abs(edges) > 1 + ROUNDING).any())


def _values_of(matrix: np.ndarray, edges: np.ndarray) -> tuple[str | None, str]:
    """Whether a matrix holds r or z, and the evidence. Edges within ±1 prove nothing: many z matrices are."""
    # Tools blank a parcel with NaN or zeros, diagonal included.
    diagonal = matrix.diagonal()[np.abs(matrix.diagonal()) > 0]
    beyond_one = is_beyond_one(edges)
    if not len(diagonal):
        if beyond_one or _is_blank(edges):
            return "z", "it has edges beyond ±1" if beyond_one else "it is empty"
        return None, "The diagonal is empty and no edge is beyond ±1, so the matrix may hold r or Fisher z"
    if (np.abs(diagonal - 1) < 0.02).all():
        if beyond_one:
            return None, "The diagonal is 1, as in r, but some edges are beyond ±1, as in Fisher z"
        return "r", "its diagonal is 1"
    if _is_z_of_one(diagonal):
        return "z", Z_OF_ONE
    if _may_be_covariance(to_matrices(edges) + np.diag(matrix.diagonal())):
        raise InputError(
            "The diagonal holds variances, so this is a covariance, or its inverse. Give Pearson's "
            "correlations or the time series.",
            "covariance",
        )
    if not beyond_one and not is_beyond_one(diagonal):
        return "r", "its diagonal holds correlations within parcels"
    return None, "The diagonal is that of neither r nor Fisher z"


def _is_z_of_one(diagonal: np.ndarray) -> bool:
    """arctanh of 1 is infinite, near 18 after rounding, or one constant after clipping."""
    clipped = 2.5 < diagonal.min() <= diagonal.max() < min(diagonal.min() + ROUNDING, LARGEST_Z)
    return bool(clipped or (np.isposinf(diagonal).any() and diagonal.min() > 7))


def _may_be_covariance(matrix: np.ndarray) -> bool:
    known = np.nan_to_num(matrix.astype(float), posinf=0, neginf=0)
    return bool(np.linalg.eigvalsh(known)[0] > -1e-4 * known.max())


def from_timeseries(series: np.ndarray) -> tuple[np.ndarray, int, bool]:
    """Pearson's r of time × parcels as z; the time points used; and whether a parcel was flat.

    A parcel that is flat, or missing for most of the scan, gets NaN edges. Time points with a gap in any
    other parcel, such as censored volumes, are left out.
    """
    series = series.astype(float)
    if (np.abs(series) > LARGEST_SIGNAL).any():
        raise InputError(
            "The time series has infinite or absurd values. Use null or NaN for a gap.", "bad_values"
        )
    gaps = np.isnan(series)
    usable = np.ones(series.shape[1], bool)
    if gaps.any():
        usable = 2 * (~gaps).sum(axis=0) > (~gaps).any(axis=1).sum()
        series = series[~gaps[:, usable].any(axis=1)]
    if len(series) < FEWEST_TIMEPOINTS:
        raise InputError(
            f"The time series has {len(series)} complete time points, and at least {FEWEST_TIMEPOINTS} are "
            "needed. Rows are time points and columns are parcels.",
            "too_short",
        )
    centred = series - series.mean(axis=0)
    norms = np.linalg.norm(centred, axis=0)
    flat = usable & (norms <= 1e-12 * np.linalg.norm(series, axis=0))
    unit = centred / np.where(usable & ~flat, norms, np.nan)
    rows, columns = edge_parcels(series.shape[1])
    return fisher_z((unit.T @ unit)[rows, columns], "r"), len(series), bool(flat.any())
