"""What the steps of an analysis are asked, and what they find."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cortexserve.cohort import Files
from cortexserve.wire.connectomes import SiteFinding
from models.connectome.analysis.selection import Flow
from models.connectome.base import Arrays, ConnectomeModel
from models.connectome.clusters import Clusters
from models.connectome.explain import Explanation
from models.connectome.findings import MotionEffect
from models.connectome.fitting.sample import Sample
from models.connectome.qc import Assessment
from models.connectome.statistics.effects import Effects
from models.connectome.statistics.prediction import Prediction


@dataclass(frozen=True)
class Options:
    covariates: list[str]
    offsets: str
    max_fd: float | None
    permutations: int
    seed: int


@dataclass
class Study:
    """`sample.cohort` holds the scans that were kept, which are those `rows` of the input's cohort.

    `assessments` cover the whole input, and `own` are the same less the flags in `findings`, which a whole
    site shares. `folds` is set if the model was fitted here. `excluded` gives the reasons to list, by row.
    `notes` say what a reader must know to judge the results.
    """

    files: Files
    options: Options
    flow: Flow
    rows: np.ndarray
    sample: Sample
    model: ConnectomeModel
    assessments: list[Assessment] = field(default_factory=list)
    own: list[Assessment] = field(default_factory=list)
    sites: Mapping[str, Arrays] = field(default_factory=dict)
    folds: np.ndarray | None = None
    excluded: dict[int, str] = field(default_factory=dict)
    unmatched: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    findings: list[SiteFinding] = field(default_factory=list)
    duplicates: list[list[int]] = field(default_factory=list)
    motion: MotionEffect | None = None
    clusters: Clusters | None = None
    prediction: Prediction | None = None
    accuracy: dict[str, Any] | None = None
    baselines: list[dict[str, Any]] = field(default_factory=list)
    effects: Effects | None = None
    explanation: Explanation | None = None

    def numbers(self, name: str) -> np.ndarray:
        """One field of every assessment, with NaN for None."""
        return np.array([getattr(one, name) for one in self.assessments], float)

    def spread(self, kept: np.ndarray) -> np.ndarray:
        """Values of the scans that were kept, in the input's rows, with NaN for the others."""
        values = np.full((len(self.files.cohort), *kept.shape[1:]), np.nan)
        values[self.rows] = kept
        return values

    @property
    def flagged(self) -> np.ndarray:
        return np.array([one.severity in ("warning", "broken") for one in self.assessments])
