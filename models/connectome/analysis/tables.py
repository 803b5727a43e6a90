"""What the steps of an analysis find, and that as the columns of each table."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cortexserve.atlas import edge_parcels
from cortexserve.cohort import Files
from cortexserve.wire.connectomes import SiteFinding
from models.connectome.base import Arrays, ConnectomeModel
from models.connectome.clusters import Clusters
from models.connectome.explain import Explanation
from models.connectome.findings import MotionEffect
from models.connectome.fitting.offsets import site_rows
from models.connectome.qc import Assessment

DIAGNOSES = {1: "ASD", 0: "control"}

Columns = dict[str, Any]


@dataclass
class Study:
    """`assessments` keep only a scan's own flags: what its whole site shares is in `findings`.

    `folds` is set if the model was fitted on this cohort. `notes` say what a reader must know to judge it.
    """

    files: Files
    model: ConnectomeModel
    method: str
    assessments: list[Assessment]
    sites: Mapping[str, Arrays] = field(default_factory=dict)
    folds: np.ndarray | None = None
    notes: list[str] = field(default_factory=list)
    findings: list[SiteFinding] = field(default_factory=list)
    duplicates: list[list[int]] = field(default_factory=list)
    motion: MotionEffect | None = None
    clusters: Clusters | None = None
    accuracy: dict[str, Any] | None = None
    explanation: Explanation | None = None

    def numbers(self, name: str) -> np.ndarray:
        """One field of every assessment, with NaN for None."""
        return np.array([getattr(one, name) for one in self.assessments], float)


def _subjects(study: Study) -> Columns:
    cohort, assessments = study.files.cohort, study.assessments
    originals = {row: group[row == group[0]] for group in study.duplicates for row in group}
    shared: dict[str | None, list[str]] = {}
    for finding in study.findings:
        shared.setdefault(finding.site, []).append(finding.flag)
    return {
        "id": cohort.ids,
        "session": cohort.phenotype["session"].astype(str) if "session" in cohort.phenotype else None,
        "site": cohort.sites,
        "diagnosis": [DIAGNOSES.get(label) for label in cohort.labels],
        "asd_score": study.numbers("asd_score"),
        "fold": np.nan if study.folds is None else study.folds + 1,
        "cluster": study.clusters.labels + 1 if study.clusters else np.nan,
        "flags": [one.flags for one in assessments],
        "site_flags": [list(dict.fromkeys(shared.get(site, ()))) for site in cohort.sites],
        "faulty_parcels": [
            [name for names in one.faulty_parcels.values() for name in names] for one in assessments
        ],
        "duplicate_of": [
            cohort.ids[originals[row]] if row in originals else None for row in range(len(cohort))
        ],
        **{name: study.numbers(name) for name in ("reconstruction_mse", "z", "review_score")},
        "worst_parcels": [[worst["parcel"] for worst in one.worst_parcels] for one in assessments],
        "n_timepoints": cohort.n_timepoints,
        "mean_fd": cohort.mean_fd,
        "read_as": cohort.read_as,
    }


def _embeddings(study: Study) -> Columns:
    axes = np.array([one.embedding for one in study.assessments]).T
    return {"id": study.files.cohort.ids} | {f"e{number}": axis for number, axis in enumerate(axes, 1)}


def _sites(study: Study) -> Columns:
    cohort, flagged = study.files.cohort, np.array([bool(one.flags) for one in study.assessments])
    groups = site_rows([site or "" for site in cohort.sites])
    counted = {"asd": cohort.labels == 1, "controls": cohort.labels == 0, "flagged": flagged}
    measured = {"z": study.numbers("z"), "timepoints": cohort.n_timepoints, "fd": cohort.mean_fd}
    return {
        "site": [name or None for name in groups],
        "scans": [len(rows) for rows in groups.values()],
        **{name: [mask[rows].sum() for rows in groups.values()] for name, mask in counted.items()},
        **{
            f"median_{name}": [_median(values[rows]) for rows in groups.values()]
            for name, values in measured.items()
        },
    }


def _accuracy(study: Study) -> Columns:
    report = study.accuracy or {"pooled": None, "by_sex": {}, "by_fold": {}}
    groups = {"all": report["pooled"]}
    groups |= {f"{by} {name}": one for by in ("sex", "fold") for name, one in report[f"by_{by}"].items()}
    groups = {name: figures for name, figures in groups.items() if figures}
    columns = {"group": list(groups), **_columns(groups.values(), "scans")}
    for measure in ("auc", "accuracy"):
        intervals = [figures[f"{measure}_interval"] or [np.nan] * 2 for figures in groups.values()]
        low, high = np.reshape(intervals, (-1, 2)).T
        columns |= {**_columns(groups.values(), measure), f"{measure}_low": low, f"{measure}_high": high}
    return columns | _columns(groups.values(), "majority_rate")


def _edges(study: Study) -> Columns:
    """All edges, the most important first, if there is a score or QC-FC to give for them."""
    atlas, found, motion = study.model.atlas, study.explanation, study.motion
    edges = np.argsort(-found.importances) if found else np.arange(atlas.n_edges if motion else 0)
    ends = {end: parcels[edges] for end, parcels in enumerate(edge_parcels(atlas.n_parcels), 1)}
    return {
        "edge": edges,
        **{f"parcel_{end}": np.array(atlas.parcels)[parcels] for end, parcels in ends.items()},
        **{f"network_{end}": np.array(atlas.networks)[parcels] for end, parcels in ends.items()},
        "importance": found.importances[edges] if found else np.nan,
        "attribution": found.attributions[edges] if found else np.nan,
        "motion_r": motion.correlations[edges] if motion else np.nan,
    }


def _problems(study: Study) -> Columns:
    files = study.files
    kinds = {
        "unreadable_file": files.unreadable,
        "row_without_subject": dict.fromkeys(files.rows_without_subject, "This row matches no scan."),
        "subject_without_row": dict.fromkeys(files.subjects_without_row, "No phenotype row matches it."),
    }
    return {
        "problem": [kind for kind, found in kinds.items() for _ in found],
        "name": [name for found in kinds.values() for name in found],
        "detail": [detail for found in kinds.values() for detail in found.values()],
    }


def _columns(rows: Iterable[Mapping[str, Any]], *names: str) -> Columns:
    rows = list(rows)
    return {name: [row[name] for row in rows] for name in names}


def _median(values: np.ndarray) -> float:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if len(known) else np.nan


TABLES: dict[str, Callable[[Study], Columns]] = {
    "subjects": _subjects,
    "embeddings": _embeddings,
    "sites": _sites,
    "site_findings": lambda study: _columns(map(vars, study.findings), *SiteFinding.__annotations__),
    "accuracy": _accuracy,
    "edges": _edges,
    "cluster_associations": lambda study: _columns(
        study.clusters.associations if study.clusters else [], "variable", "effect", "p", "subjects"
    ),
    "problems": _problems,
}
