"""What the service answers, as typed values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cortexserve.cohort import Cohort


@dataclass(frozen=True)
class CalibrationReport:
    """`r2_after` is cross-validated, and `r2_per_muscle` follows `muscles`. Without EMG they are None.

    `silent_units` are the columns that never fired; `absent_units` are the decoder's that the rig lacks.
    """

    bins: int
    muscles: tuple[str, ...]
    r2_before: float | None
    r2_after: float | None
    r2_per_muscle: list[float | None] | None
    silent_units: list[int]
    absent_units: list[str]


@dataclass(frozen=True)
class Drift:
    """How the firing compares with the calibration's. `shift` is the share of units whose rate has moved."""

    recalibrate: bool = False
    reason: str | None = None
    shift: float | None = None
    silent_units: tuple[int, ...] = ()
    noisy_units: tuple[int, ...] = ()


@dataclass(frozen=True)
class Status:
    """A session as last heard of. It has no layout while the decoder waits for a calibration to give one."""

    units: int | None = None
    muscles: tuple[str, ...] | None = None
    bin_size_s: float | None = None
    calibrated: bool = False
    drift: Drift = Drift()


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
