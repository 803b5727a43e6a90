"""The one protocol of connectome models. Serving code and the analyses use nothing else."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cortexserve.atlas import Atlas
from cortexserve.cohort import Cohort
from cortexserve.errors import ConflictError
from models.connectome.covariates import Term, code
from models.connectome.target import AUTISM

NOTICE = "For research only. These results are not a diagnosis and must not guide anyone's care."

# Plain arrays by name, so that a checkpoint or a database can hold them. See sites.py and reference.py.
Arrays = dict[str, np.ndarray]


class Output(NamedTuple):
    """embeddings (subjects, width), reconstructions (subjects, edges), and `logits` (subjects,).

    These are log-odds of the target's case group, or a continuous target in its own units.
    """

    embeddings: np.ndarray
    reconstructions: np.ndarray
    logits: np.ndarray | None


class ConnectomeModel(ABC):
    """Turns connectomes into features, and features into an embedding, a reconstruction and a score.

    Features are float32 (subjects, spaces, edges). Space 0 holds the edges themselves, with missing ones
    filled; a model may add other views of each pair of parcels. Site offsets are subtracted from features.
    `centre` (spaces, edges) is the mean of the training subjects' features, and `reference` holds the QC
    measures of held-out training subjects, if the model had any.
    """

    name: str
    embedding_width: int
    scored = False
    target = AUTISM  # what the score is about, if there is one
    device = torch.device("cpu")
    explain_steps, explain_batch = 32, 16  # points along the path, and how many are in memory at once

    def __init__(self, atlas: Atlas, centre: np.ndarray) -> None:
        self.atlas = atlas
        self.centre = centre
        self.sites: dict[str, Arrays] = {}
        self.covariates: list[Term] = []
        self.reference: Arrays = {}
        self.fingerprint = ""
        self.metrics: dict[str, Any] = {}

    @abstractmethod
    def features(self, vectors: np.ndarray) -> np.ndarray:
        """(subjects, edges) in Fisher z, NaN where missing, to finite features."""

    @abstractmethod
    def run(self, features: np.ndarray) -> Output:
        """Each subject's output depends on that subject's features alone."""

    def adjust(self, logits: np.ndarray, cohort: Cohort) -> np.ndarray:
        """The `logits` of `run`, allowing for what else is known of each scan.

        The part that goes with its covariates is removed. A continuous target then takes the mean and spread
        that it had at the scan's site, if that is a training site.
        """
        logits = logits - code(cohort, self.covariates) @ [term.slope for term in self.covariates]
        lines = [self.sites.get(name or "", {}).get("line", (1, 0)) for name in cohort.sites]
        spreads, shifts = np.array(lines, float).reshape(-1, 2).T
        return spreads * logits + shifts

    @property
    def gradient(self) -> np.ndarray | None:
        """That of `logits`, as (spaces, edges), if they are linear in the features."""
        return None

    def logits(self, features: Tensor) -> Tensor:
        """The log-odds of `run` as a differentiable function, on `device`."""
        raise ConflictError(
            f"This {self.name} model has no score to explain. Train one on a labelled cohort with "
            "python -m training.abide --model tangent, and serve it through CORTEXSERVE_CONNECTOME.",
            "no_score",
        )

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The settings and tensors that are particular to this kind of model, for its checkpoint."""
        return {}, {}

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "fingerprint": self.fingerprint,
            "atlas": self.atlas.name,
            "parcels": self.atlas.n_parcels,
            "edges": self.atlas.n_edges,
            "embedding_width": self.embedding_width,
            "scored": self.scored,
            "target": self.target.describe() if self.scored else None,
            "covariates": list(dict.fromkeys(term.column for term in self.covariates)),
            "sites": sorted(self.sites),
            "device": str(self.device),
            "metrics": self.metrics,
            "notice": NOTICE,
        }
