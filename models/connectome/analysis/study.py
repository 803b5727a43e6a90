"""A study, and its plan before anything is fitted: whose each scan is, and which scans take part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from cortexserve.cohort import Cohort, Files
from cortexserve.errors import InputError
from cortexserve.wire.connectomes import SiteFinding
from models.connectome.analysis.selection import Flow, Listed, match_exclusions
from models.connectome.base import Arrays, ConnectomeModel
from models.connectome.clusters import Clusters
from models.connectome.covariates import unknown
from models.connectome.duplicates import find_duplicates
from models.connectome.explain import Explanation
from models.connectome.findings import MotionEffect
from models.connectome.fitting.ridge import basis_of, residuals
from models.connectome.fitting.sample import Sample, agreed_values
from models.connectome.fitting.splits import order_by_content
from models.connectome.networks import Networks
from models.connectome.out_of_fold import can_predict
from models.connectome.qc import Assessment, prepare, usable
from models.connectome.statistics.effects import FEWEST_FREEDOM, Effects, adjusting_basis
from models.connectome.statistics.prediction import Prediction
from models.connectome.target import AUTISM, Target, find_column

LEAST_LEFT = 0.02  # The share of the target's variance within sites that the covariates must leave.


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
    duplicates: list[list[int]]
    excluded: dict[int, str]
    unmatched: list[str]
    assessments: list[Assessment] = field(default_factory=list)
    own: list[Assessment] = field(default_factory=list)
    sites: Mapping[str, Arrays] = field(default_factory=dict)
    folds: np.ndarray | None = None
    notes: list[str] = field(default_factory=list)
    findings: list[SiteFinding] = field(default_factory=list)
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


def plan(
    files: Files,
    model: ConnectomeModel | None,
    target: Target,
    options: Options,
    named: Sequence[str],
    listed: list[Listed],
) -> Study:
    """A study with nothing found yet. A person needs a value for the `named` covariates."""
    cohort, model = files.cohort, model or Networks(files.cohort.atlas)
    prepare(model, cohort.vectors[:0])  # Another atlas is refused.
    order = order_by_content(cohort)
    duplicates = [sorted(group, key=cohort.ids.__getitem__) for group in find_duplicates(cohort.vectors)]
    flow = Flow(_people(cohort, duplicates), np.ones(len(cohort), bool))
    flow.count("Found")
    if files.unreadable:
        flow.steps[0]["scans"] += len(files.unreadable)
        flow.count("Unreadable file", len(files.unreadable))
    excluded, unmatched = match_exclusions(cohort, listed)
    flow.leave_out(~usable(cohort, model.atlas), "Broken beyond use")
    flow.leave_out(np.isin(np.arange(len(cohort)), list(excluded)), "In the exclusion list")
    if options.max_fd is not None:
        if not options.max_fd > 0 or np.isnan(cohort.mean_fd).all():
            raise InputError("A limit on motion must be above 0, and needs a mean FD: no scan has one.")
        flow.leave_out(cohort.mean_fd > options.max_fd, f"Mean FD above {options.max_fd:g} mm")
    if (listed or options.max_fd) and not flow.kept.any():
        raise InputError("That leaves no scan. Shorten the exclusion list, or raise the limit on motion.")
    excluded = {row: excluded.get(row) or reason for row, reason in flow.reasons.items()}
    flow.count("Kept")

    rows = order[flow.kept[order]]
    kept = target.labelled(cohort.take(rows))
    kept.phenotype["participant_id"] = flow.people[rows].astype(str)
    kept.named_atlas = cohort.named_atlas if model.atlas == cohort.atlas else model.atlas
    values = target.values(kept)
    if target != AUTISM or np.isfinite(values).any():
        lacking = "Neither {} nor {}".format(*target.groups) if target.groups else f"No {target.name}"
        gaps = {lacking: np.isnan(values), "Has scans in both groups": np.isnan(agreed_values(kept, target))}
        required = {find_column(cohort, name) for name in ([named] if isinstance(named, str) else named)}
        gaps |= {f"No {name}": unknown(kept, name) for name in options.covariates if name in required}
        for reason, mask in gaps.items():
            flow.leave_out(np.isin(np.arange(len(cohort)), rows[mask]), reason)
    sample = Sample.of(kept, target, flow.kept[rows])
    flow.count("Analysed")
    _check_covariates(sample, options.covariates)
    return Study(files, options, flow, rows, sample, model, duplicates, excluded, unmatched)


def _people(cohort: Cohort, duplicates: list[list[int]]) -> np.ndarray:
    """A number for each scan's person. Whoever shares a scan with another is the same person."""
    names = np.unique(cohort.people, return_inverse=True)[1]
    links = np.array([(names[group[0]], names[row]) for group in duplicates for row in group], int)
    graph = sparse.coo_array((np.ones(len(links)), links.reshape(-1, 2).T), (len(cohort),) * 2)
    return sparse.csgraph.connected_components(graph, directed=False)[1][names]


def _check_covariates(sample: Sample, covariates: list[str]) -> None:
    if not covariates or not can_predict(sample, "all"):
        return
    basis = adjusting_basis(sample, covariates)
    left = np.square(residuals(sample.values, basis)).sum()
    whole = np.square(residuals(sample.values, basis_of(sample.shares))).sum()
    if left < LEAST_LEFT * whole or len(sample) - basis.shape[1] <= FEWEST_FREEDOM:
        raise InputError(
            f"The covariates ({', '.join(covariates)}) leave next to nothing of {sample.target.name} to "
            f"test in these {len(sample):,} people. Name fewer, or set",
            "bad_covariate",
            option="covariates",
            value="none",
        )
