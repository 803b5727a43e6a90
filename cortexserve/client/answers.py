"""What the service answers, as typed values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cortexserve.wire.connectomes import Subtypes
from cortexserve.wire.flags import Severity


@dataclass(frozen=True)
class Assessed:
    """One entry for each subject. `prediction`, `asd_score` and `z` are NaN where there is none.

    `withheld` says why a subject has no prediction, and `shared_fault` what is wrong with most subjects.
    `checked_together` is false if the cohort went in batches, and so duplicates may have been missed.
    """

    model: str
    notice: str
    ids: list[str]
    read_as: list[str]
    target: dict[str, Any] | None
    prediction: np.ndarray
    withheld: list[str | None]
    asd_score: np.ndarray
    reconstruction_mse: np.ndarray
    z: np.ndarray
    flags: list[list[str]]
    severity: list[Severity | None]
    shared_fault: str | None
    flag_meanings: dict[str, str]
    flag_severities: dict[str, Severity]
    flag_advice: dict[str, str]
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
    reconstruction: np.ndarray | None


@dataclass
class Clusters(Subtypes):
    """`labels` and `coordinates` have a row for each subject: −1 and NaN for a broken scan."""

    ids: list[str]
    labels: np.ndarray
    coordinates: np.ndarray
    flags: list[list[str]]
