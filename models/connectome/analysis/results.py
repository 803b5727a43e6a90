"""What `analyse` returns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cortexserve import __version__
from cortexserve.cohort import Cohort
from models.connectome.analysis.tables import TABLES, Study
from models.connectome.base import NOTICE, ConnectomeModel

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class Results:
    """`tables` holds a data frame for each TSV file of `cortexserve cohort`, and `summary` its summary.json.

    `coordinates` places each scan on the embedding's two principal axes, if there are enough scans.
    """

    summary: dict[str, Any]
    tables: dict[str, "DataFrame"] = field(repr=False)
    model: ConnectomeModel = field(repr=False)
    cohort: Cohort = field(repr=False)
    coordinates: np.ndarray | None = field(repr=False)

    @classmethod
    def of(cls, study: Study) -> Self:
        import pandas as pd  # The service and the trainers import this package, and start sooner without it.

        tables = {name: pd.DataFrame(columns(study)) for name, columns in TABLES.items()}
        coordinates = study.clusters.coordinates if study.clusters else None
        return cls(_summary(study), tables, study.model, study.files.cohort, coordinates)


def _summary(study: Study) -> dict[str, Any]:
    files, cohort, clusters = study.files, study.files.cohort, study.clusters
    return {
        "notice": NOTICE,
        "version": __version__,
        "model": study.model.name,
        "atlas": study.model.atlas.name,
        "method": study.method,
        "notes": study.notes,
        "scans": len(cohort),
        "subjects": len(set(cohort.ids)),
        "sites": len(set(cohort.sites) - {None}),
        "flagged": sum(bool(one.flags) for one in study.assessments),
        "flags": dict(Counter(flag for one in study.assessments for flag in one.flags).most_common()),
        "site_findings": [asdict(finding) for finding in study.findings],
        "duplicates": [[cohort.ids[row] for row in group] for group in study.duplicates],
        "motion": study.motion and _fields(study.motion, without=["correlations"]),
        "accuracy": study.accuracy,
        "clusters": clusters
        and {"sizes": np.bincount(clusters.labels).tolist(), **_fields(clusters, ["labels", "coordinates"])},
        "explanation": study.explanation and _fields(study.explanation, ["attributions", "importances"]),
        "unreadable": [{"file": name, "reason": why} for name, why in files.unreadable.items()],
        "rows_without_subject": files.rows_without_subject,
        "subjects_without_row": files.subjects_without_row,
    }


def _fields(source: object, without: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in vars(source).items() if name not in without}
