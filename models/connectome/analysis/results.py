"""What `analyse` returns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cortexserve import __version__
from cortexserve.atlas import edge_parcels
from cortexserve.cohort import Cohort
from cortexserve.connectomes.phenotype import describe_mismatches
from cortexserve.wire.flags import by_severity, headline
from models.connectome.analysis import methods, wording
from models.connectome.analysis.study import Study
from models.connectome.analysis.tables import TABLES
from models.connectome.base import NOTICE, ConnectomeModel
from models.connectome.fitting.offsets import remove_offsets
from models.connectome.statistics.prediction import motion_dependence
from models.connectome.target import offered_targets

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class Results:
    """`tables` holds a data frame for each TSV file of `cortexserve cohort`, and `summary` its summary.json.

    `harmonised` holds the scans that were kept, less their sites' offsets. `coordinates` places each scan of
    `cohort` on the embedding's two principal axes, if there are enough, with NaN for one that was not kept.
    """

    summary: dict[str, Any]
    tables: dict[str, "DataFrame"] = field(repr=False)
    model: ConnectomeModel = field(repr=False)
    cohort: Cohort = field(repr=False)
    harmonised: Cohort = field(repr=False)
    coordinates: np.ndarray | None = field(repr=False)

    @classmethod
    def of(cls, study: Study) -> Self:
        import pandas as pd  # The service and the trainers import this package, and start sooner without it.

        tables = {name: pd.DataFrame(columns(study)) for name, columns in TABLES.items()}
        coordinates = study.spread(study.clusters.coordinates) if study.clusters else None
        harmonised = study.files.cohort.take(np.sort(study.rows))
        sites = {**study.model.sites, **study.sites}
        of_edges = {name: {"offset": site["offset"][0]} for name, site in sites.items()}
        remove_offsets(harmonised.vectors, harmonised.sites, of_edges)
        return cls(_summary(study), tables, study.model, study.files.cohort, harmonised, coordinates)

    def harmonised_edges(self) -> "DataFrame":
        """`harmonised` with a row for each scan, under its id, and a column for each pair of parcels."""
        import pandas as pd

        atlas = self.model.atlas
        pairs = pd.MultiIndex.from_arrays(np.take(atlas.parcels, edge_parcels(atlas.n_parcels)))
        return pd.DataFrame(self.harmonised.vectors, pd.Index(self.harmonised.ids, name="id"), pairs)


def _summary(study: Study) -> dict[str, Any]:
    files, cohort, sample, found = study.files, study.files.cohort, study.sample, study.prediction
    flags = Counter(flag for one in study.assessments for flag in one.flags if flag != "unknown_site")
    explanation = _fields(study.explanation, without=["attributions", "importances", "directions"])
    for edge in explanation["edges"] if explanation else ():
        edge["attribution"] = edge["direction"] * edge["importance"]
    summary: dict[str, Any] = {
        "notice": NOTICE,
        "version": __version__,
        "shared_fault": headline([one.flags for one in study.assessments]),
        "model": study.model.name,
        "fitted": study.folds is not None,
        "atlas": sample.cohort.atlas.name,
        "target": sample.target.describe() if len(sample) or study.model.scored else None,
        "targets_offered": [] if len(sample) else [target.describe() for target in offered_targets(cohort)],
        "options": asdict(study.options),
        "result": found and found.result(),
        "baselines": study.baselines,
        "motion_dependence": found and motion_dependence(found),
        "effects": study.effects
        and {"edges": _passing(study.effects.edges), "networks": _passing(study.effects.networks)},
        "scans": len(cohort),
        "subjects": len(set(study.flow.people)),
        "sites": len(set(cohort.sites) - {None}),
        "flow": study.flow.steps,
        "flagged": int(study.flagged.sum()),
        "flags": {flag: flags[flag] for flag in by_severity(flags)},
        "site_findings": [asdict(finding) for finding in study.findings],
        "duplicates": sorted([cohort.ids[row] for row in group] for group in study.duplicates),
        "motion": _fields(study.motion, without=["correlations"]),
        "accuracy": study.accuracy,
        "clusters": _fields(study.clusters, without=["labels", "coordinates"]),
        "explanation": explanation,
        "input": describe_mismatches(files),
        "columns": files.columns,
        "unreadable": [{"file": name, "reason": why} for name, why in files.unreadable.items()],
        "rows_without_subject": files.rows_without_subject,
        "subjects_without_row": files.subjects_without_row,
    }
    return summary | {
        "findings": wording.findings(study, summary),
        "advice": wording.advice(study, summary),
        "notes": wording.notes(study, summary),
        "method": methods.in_short(study),
        "methods": methods.in_full(study),
    }


def _passing(tests: dict[str, np.ndarray]) -> dict[str, int]:
    passed = {"tested": ~np.isnan(tests["p"]), "fdr": tests["q_fdr"] < 0.05, "fwe": tests["p_fwe"] < 0.05}
    return {name: int(mask.sum()) for name, mask in passed.items()}


def _fields(found: Any, without: Sequence[str]) -> dict[str, Any] | None:
    return found and {name: value for name, value in vars(found).items() if name not in without}
