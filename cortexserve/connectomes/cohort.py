"""A cohort: connectomes in one convention, with what is known about each scan."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cortexserve.atlas import Atlas, atlas_for, parcel_count
from cortexserve.wire.connectomes import FileUse

# What tells one person's scans apart in an id: the entities after a BIDS label, or a numbered occasion.
OCCASION = re.compile(
    r"(\bsub-[a-z0-9]+)_[a-z]+-[^#]*$|[_-](?:(?:ses|run|task)-[a-z0-9]+|(?:ses|session|run|visit|condition)[_-]?\d+)",
    re.IGNORECASE,
)
# A cohort's fields with an entry for each scan, beside its phenotype.
LISTS = ("ids", "read_as", "flags", "sites", "files")
ARRAYS = ("vectors", "labels", "n_timepoints", "mean_fd")


@dataclass
class Cohort:
    """One row for each scan. An id repeats where a subject has several scans.

    `vectors` is float32 (scans, edges): Fisher z in `numpy.triu_indices(n, 1)` order, NaN for a missing edge.
    `labels` is 1 for ASD and 0 for a control. What is unknown is NaN in an array of numbers, None in `sites`
    and "" in a text column of `phenotype`, where `sex` is "M" or "F". Fields left out are filled as unknown.
    `files` names each scan's files, and `named_atlas` is the atlas where its size alone does not tell it.
    """

    ids: list[str]
    vectors: np.ndarray
    read_as: list[str] = field(default_factory=list)
    flags: list[list[str]] = field(default_factory=list)
    labels: np.ndarray = field(default_factory=lambda: np.empty(0))
    sites: list[str | None] = field(default_factory=list)
    n_timepoints: np.ndarray = field(default_factory=lambda: np.empty(0))
    mean_fd: np.ndarray = field(default_factory=lambda: np.empty(0))
    phenotype: dict[str, np.ndarray] = field(default_factory=dict)
    files: list[list[str]] = field(default_factory=list)
    named_atlas: Atlas | None = None

    def __post_init__(self) -> None:
        count = len(self.ids)
        self.read_as = self.read_as or [""] * count
        self.flags = self.flags or [[] for _ in range(count)]
        self.files = self.files or [[] for _ in range(count)]
        self.sites = self.sites or [None] * count
        for name in ("labels", "n_timepoints", "mean_fd"):
            known = getattr(self, name)
            setattr(self, name, np.asarray(known, float) if len(known) else np.full(count, np.nan))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def atlas(self) -> Atlas:
        return self.named_atlas or atlas_for(parcel_count(self.vectors.shape[1]))

    @property
    def people(self) -> list[str]:
        """Whose each scan is: its `participant_id` if that is a column, or its id without session and run."""
        stated = self.phenotype.get("participant_id", [""] * len(self))
        return [
            str(person) if person and person == person else OCCASION.sub(r"\1", name)
            for person, name in zip(stated, self.ids, strict=True)
        ]

    def take(self, indices: Any) -> "Cohort":
        """A copy of the scans that `indices` picks: numbers, a mask or a slice."""
        rows = np.arange(len(self))[indices]
        taken: dict[str, Any] = {name: [getattr(self, name)[row] for row in rows] for name in LISTS}
        taken |= {name: getattr(self, name)[rows] for name in ARRAYS}
        taken["flags"] = [list(flags) for flags in taken["flags"]]
        return replace(self, **taken, phenotype={name: cells[rows] for name, cells in self.phenotype.items()})


@dataclass
class Files:
    """What was read, and what was left out: `unreadable` gives each such file its reason.

    `account` says what became of every file. `columns` names the table's column for each fact that it gave:
    `id`, `session`, `diagnosis`, `site`, `age`, `sex`, `mean_fd` and `n_timepoints`.
    """

    cohort: Cohort
    unreadable: dict[str, str] = field(default_factory=dict)
    rows_without_subject: list[str] = field(default_factory=list)
    subjects_without_row: list[str] = field(default_factory=list)
    account: list[FileUse] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)

    def rename(self, new: Callable[[str], str]) -> None:
        """Call every file by another name."""
        self.unreadable = {new(file): reason for file, reason in self.unreadable.items()}
        self.cohort.files = [list(map(new, files)) for files in self.cohort.files]
        for use in self.account:
            use.file = new(use.file)


def concatenate(cohorts: Sequence[Cohort]) -> Cohort:
    """One cohort of all the scans. A phenotype column that some lack is unknown for those."""
    if len(cohorts) == 1:
        return cohorts[0]
    joined: dict = {name: [item for one in cohorts for item in getattr(one, name)] for name in LISTS}
    joined |= {name: np.concatenate([getattr(one, name) for one in cohorts]) for name in ARRAYS}
    columns = dict.fromkeys(name for cohort in cohorts for name in cohort.phenotype)
    return replace(cohorts[0], **joined, phenotype={name: _column(cohorts, name) for name in columns})


def _column(cohorts: Sequence[Cohort], name: str) -> np.ndarray:
    columns = [cohort.phenotype.get(name, np.full(len(cohort), np.nan)) for cohort in cohorts]
    if any(column.dtype.kind == "U" for column in columns):
        columns = [np.where(column != column, "", column.astype(str)) for column in columns]
    return np.concatenate(columns)
