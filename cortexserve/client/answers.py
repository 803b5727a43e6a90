"""What the service answers, as typed values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cortexserve.cohort import Cohort


@dataclass(frozen=True)
class Assessed:
    """One entry for each subject. `asd_score` and `z` are NaN where there is none.

    `checked_together` is false if the cohort went in batches, and so duplicates may have been missed.
    """

    model: str
    notice: str
    ids: list[str]
    read_as: list[str]
    asd_score: np.ndarray
    reconstruction_mse: np.ndarray
    z: np.ndarray
    flags: list[list[str]]
    faulty_parcels: list[dict[str, list[str]]]
    checked_together: bool


@dataclass(frozen=True)
class Embedded(Assessed):
    """`embeddings` is float32 (subjects, width)."""

    embeddings: np.ndarray


@dataclass(frozen=True)
class Quality(Assessed):
    """`duplicates` groups subjects by position. `site_findings` and `motion` need `checked_together`."""

    review_score: np.ndarray
    worst_parcels: list[list[dict[str, Any]]]
    duplicates: list[list[int]]
    site_findings: list[dict[str, Any]] | None
    motion: dict[str, Any] | None
    flag_meanings: dict[str, str]
    reconstruction: np.ndarray | None


@dataclass(frozen=True)
class Clusters:
    """`clusters` is 1 for no subtypes. `labels` and `coordinates` have a row for each subject."""

    model: str
    notice: str
    clusters: int
    finding: str
    ids: list[str]
    labels: np.ndarray
    coordinates: np.ndarray
    flags: list[list[str]]
    stability: float | None
    null_stability: float | None
    candidates: list[dict[str, float]]
    associations: list[dict[str, Any]]


@dataclass(frozen=True)
class Files:
    """What was read, and what was not: `unreadable` gives each such file its reason."""

    cohort: Cohort
    unreadable: dict[str, str]
    rows_without_subject: list[str]
    subjects_without_row: list[str]
