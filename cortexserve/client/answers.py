"""What the service answers, as typed values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cortexserve.wire.connectomes import Subtypes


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


@dataclass
class Clusters(Subtypes):
    """`labels` and `coordinates` have a row for each subject."""

    ids: list[str]
    labels: np.ndarray
    coordinates: np.ndarray
    flags: list[list[str]]
