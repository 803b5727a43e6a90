"""Parcels, and the one edge order used everywhere: `numpy.triu_indices(n, 1)`."""

import csv
import math
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files

import numpy as np

from cortexserve.errors import InputError

SCHAEFER = "schaefer100"


@dataclass(frozen=True)
class Atlas:
    """Parcel names in matrix order, each parcel's network, and centroids (parcels × 3, MNI mm) if known."""

    name: str
    parcels: tuple[str, ...]
    networks: tuple[str, ...]
    centroids: np.ndarray | None = field(default=None, compare=False, repr=False)

    @property
    def n_parcels(self) -> int:
        return len(self.parcels)

    @property
    def n_edges(self) -> int:
        return math.comb(self.n_parcels, 2)


@cache
def schaefer_table() -> tuple[dict[str, str], ...]:
    """The rows of `schaefer100.tsv`, which names its sources."""
    lines = files("cortexserve").joinpath("schaefer100.tsv").read_text("utf-8").splitlines()
    return tuple(csv.DictReader((line for line in lines if not line.startswith("#")), delimiter="\t"))


@cache
def schaefer100() -> Atlas:
    """Schaefer-100 in 7-network order, with names such as `LH_Vis_1`."""
    names = tuple(row["name"] for row in schaefer_table())
    centroids = np.array([[float(row[axis]) for axis in "xyz"] for row in schaefer_table()])
    centroids.flags.writeable = False
    return Atlas(SCHAEFER, names, tuple(name.split("_")[1] for name in names), centroids)


@cache
def atlas_for(n_parcels: int) -> Atlas:
    """Schaefer-100 for 100 parcels; otherwise numbered parcels in one network."""
    if n_parcels == 100:
        return schaefer100()
    names = tuple(f"parcel_{number}" for number in range(1, n_parcels + 1))
    return Atlas(f"parcels{n_parcels}", names, ("all",) * n_parcels)


def triangle_side(length: int) -> int | None:
    """The n for which `length` is n(n − 1)/2, if there is one."""
    side = (1 + math.isqrt(1 + 8 * length)) // 2
    return side if length > 0 and math.comb(side, 2) == length else None


def parcel_count(n_edges: int) -> int:
    """The number of parcels that gives `n_edges` edges."""
    side = triangle_side(n_edges)
    if side is None:
        raise InputError(
            f"No number of parcels gives {n_edges:,} edges. n parcels give n(n − 1)/2, so 100 give 4,950.",
            "wrong_shape",
        )
    return side


@cache
def edge_parcels(n_parcels: int) -> tuple[np.ndarray, np.ndarray]:
    """The two parcels of each edge."""
    rows, columns = np.triu_indices(n_parcels, 1)
    rows.flags.writeable = columns.flags.writeable = False
    return rows, columns


@cache
def _edge_numbers(n_parcels: int) -> np.ndarray:
    rows, columns = edge_parcels(n_parcels)
    numbers = np.zeros((n_parcels, n_parcels), np.intp)
    numbers[rows, columns] = numbers[columns, rows] = np.arange(len(rows))
    return numbers


def to_matrices(vectors: np.ndarray, diagonal: float = 0) -> np.ndarray:
    """(..., edges) to symmetric (..., parcels, parcels)."""
    vectors = np.asarray(vectors)
    n_parcels = parcel_count(vectors.shape[-1])
    matrices = vectors.take(_edge_numbers(n_parcels), axis=-1)
    matrices[..., np.arange(n_parcels), np.arange(n_parcels)] = diagonal
    return matrices


def to_vectors(matrices: np.ndarray) -> np.ndarray:
    """The upper triangles of (..., parcels, parcels), as (..., edges)."""
    matrices = np.asarray(matrices)
    n_parcels = matrices.shape[-1]
    rows, columns = edge_parcels(n_parcels)
    return matrices.reshape(*matrices.shape[:-2], n_parcels**2).take(rows * n_parcels + columns, axis=-1)
