"""A cohort: connectomes in one convention, with what is known about each scan."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cortexserve.files import replacing


def _unset() -> np.ndarray:
    return np.empty(0)


@dataclass
class Cohort:
    """One row for each scan. An id repeats where a subject has several scans.

    `vectors` is float32 (scans, edges): Fisher z in `numpy.triu_indices(n, 1)` order, NaN for a missing edge.
    `labels` is 1 for ASD and 0 for a control. What is unknown is NaN in an array of numbers, None in `sites`
    and "" in a text column of `phenotype`, where `sex` is "M" or "F". Fields left out are filled as unknown.
    """

    ids: list[str]
    vectors: np.ndarray
    read_as: list[str] = field(default_factory=list)
    flags: list[list[str]] = field(default_factory=list)
    labels: np.ndarray = field(default_factory=_unset)
    sites: list[str | None] = field(default_factory=list)
    n_timepoints: np.ndarray = field(default_factory=_unset)
    mean_fd: np.ndarray = field(default_factory=_unset)
    phenotype: dict[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        count = len(self.ids)
        self.read_as = self.read_as or [""] * count
        self.flags = self.flags or [[] for _ in range(count)]
        self.sites = self.sites or [None] * count
        for name in ("labels", "n_timepoints", "mean_fd"):
            known = getattr(self, name)
            setattr(self, name, np.asarray(known, float) if len(known) else np.full(count, np.nan))

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, indices: Any) -> "Cohort":
        """A copy of the scans that `indices` picks: numbers, a mask or a slice."""
        rows = np.arange(len(self))[indices]
        return Cohort(
            [self.ids[row] for row in rows],
            self.vectors[rows],
            [self.read_as[row] for row in rows],
            [list(self.flags[row]) for row in rows],
            self.labels[rows],
            [self.sites[row] for row in rows],
            self.n_timepoints[rows],
            self.mean_fd[rows],
            {name: column[rows] for name, column in self.phenotype.items()},
        )


def read_cohort(paths: Path | Sequence[Path], phenotype: Path | None = None) -> Cohort:
    """The cohort in a `.npz`."""
    with np.load(paths if isinstance(paths, (str, Path)) else paths[0]) as file:
        arrays = dict(file)
    vectors = arrays.pop("X").astype(np.float32)
    ids = [str(name) for name in arrays.pop("subject", range(1, len(vectors) + 1))]
    sites: list[str | None] = [str(site) or None for site in arrays.pop("site", [])]
    known = [arrays.pop(name, _unset()) for name in ("y", "n_timepoints", "mean_fd")]
    if "sex" in arrays and arrays["sex"].dtype.kind != "U":
        arrays["sex"] = np.where(arrays["sex"] == 1, "M", "F")
    return Cohort(ids, vectors, [], [], known[0], sites, known[1], known[2], arrays)


def write_cohort(path: Path, cohort: Cohort) -> None:
    """Write the `.npz` that `read_cohort` and the trainer read."""
    arrays: dict[str, Any] = {
        **cohort.phenotype,
        "X": cohort.vectors,
        "y": cohort.labels,
        "site": np.array([site or "" for site in cohort.sites]),
        "subject": np.array(cohort.ids),
        "n_timepoints": cohort.n_timepoints,
        "mean_fd": cohort.mean_fd,
    }
    with replacing(Path(path)) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)
