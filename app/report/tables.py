"""The results as rows, which the TSV tables, the summary and the report all show."""

import csv
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any, TextIO

import numpy as np

from app.report.analysis import Results
from cortexserve import __version__
from cortexserve.atlas import edge_parcels
from models.connectome.base import NOTICE
from models.connectome.fitting.offsets import site_rows

SHORT_NOTICE = "research only, not diagnosis"
DIAGNOSES = {1: "ASD", 0: "control"}
FORMULA_STARTS = ("=", "+", "-", "@")

Row = dict[str, Any]


def subject_rows(results: Results) -> list[Row]:
    cohort, rows = results.inputs.cohort, []
    copies = {row: group for group in results.duplicates for row in group}
    shared: dict[str | None, list[str]] = {}
    for finding in results.findings:
        shared.setdefault(finding.site, []).append(finding.flag)
    for row, one in enumerate(results.assessments):
        original = next((other for other in copies.get(row, ()) if other != row), None)
        rows.append(
            {
                "id": one.id,
                "session": str(cohort.phenotype["session"][row]) if "session" in cohort.phenotype else None,
                "site": cohort.sites[row],
                "diagnosis": DIAGNOSES.get(cohort.labels[row]),
                "asd_score": one.asd_score,
                "fold": None if results.folds is None else int(results.folds[row]) + 1,
                "cluster": int(results.clusters.labels[row]) + 1 if results.clusters else None,
                "flags": one.flags,
                "site_flags": list(dict.fromkeys(shared.get(cohort.sites[row], ()))),
                "faulty_parcels": [name for names in one.faulty_parcels.values() for name in names],
                "duplicate_of": None if original is None else cohort.ids[original],
                "reconstruction_mse": one.reconstruction_mse,
                "z": one.z,
                "review_score": one.review_score,
                "worst_parcels": [worst["parcel"] for worst in one.worst_parcels],
                "n_timepoints": _known(cohort.n_timepoints[row]),
                "mean_fd": _known(cohort.mean_fd[row]),
                "read_as": cohort.read_as[row],
            }
        )
    return rows


def embedding_rows(results: Results) -> Iterator[Row]:
    names = [f"e{number + 1}" for number in range(results.model.embedding_width)]
    for one in results.assessments:
        yield {"id": one.id, **dict(zip(names, one.embedding.tolist(), strict=True))}


def site_summaries(results: Results) -> Iterator[Row]:
    cohort = results.inputs.cohort
    z = np.array([one.z for one in results.assessments], float)
    for name, rows in site_rows([site or "" for site in cohort.sites]).items():
        yield {
            "site": name or None,
            "scans": len(rows),
            "asd": int((cohort.labels[rows] == 1).sum()),
            "controls": int((cohort.labels[rows] == 0).sum()),
            "flagged": sum(bool(results.assessments[row].flags) for row in rows),
            "median_z": _median(z[rows]),
            "median_timepoints": _median(cohort.n_timepoints[rows]),
            "median_fd": _median(cohort.mean_fd[rows]),
        }


def accuracy_rows(results: Results) -> Iterator[Row]:
    report = results.accuracy or {"pooled": None, "by_sex": {}, "by_fold": {}}
    groups = {"all": report["pooled"]}
    groups |= {f"{by} {name}": one for by in ("sex", "fold") for name, one in report[f"by_{by}"].items()}
    for name, figures in groups.items():
        if figures:
            row = {"group": name, "scans": figures["scans"]}
            for measure in ("auc", "accuracy"):
                low, high = figures[f"{measure}_interval"] or (None, None)
                row |= {measure: figures[measure], f"{measure}_low": low, f"{measure}_high": high}
            yield row | {"majority_rate": figures["majority_rate"]}


def edge_rows(results: Results) -> Iterator[Row]:
    """All edges, the most important first, if there is a score or QC-FC to give for them."""
    atlas, found, motion = results.model.atlas, results.explanation, results.motion
    ends = np.column_stack(edge_parcels(atlas.n_parcels))
    for edge in np.argsort(-found.importances) if found else range(atlas.n_edges if motion else 0):
        yield {
            "edge": int(edge),
            **{f"parcel_{end}": atlas.parcels[parcel] for end, parcel in enumerate(ends[edge], 1)},
            **{f"network_{end}": atlas.networks[parcel] for end, parcel in enumerate(ends[edge], 1)},
            "importance": float(found.importances[edge]) if found else None,
            "attribution": float(found.attributions[edge]) if found else None,
            "motion_r": float(motion.correlations[edge]) if motion else None,
        }


def problem_rows(results: Results) -> list[Row]:
    inputs = results.inputs
    kinds = {
        "unreadable_file": inputs.unreadable,
        "row_without_subject": dict.fromkeys(inputs.rows_without_subject, "This row matches no scan."),
        "subject_without_row": dict.fromkeys(inputs.subjects_without_row, "No phenotype row matches it."),
    }
    return [
        {"problem": kind, "name": name, "detail": detail}
        for kind, found in kinds.items()
        for name, detail in found.items()
    ]


# Each file's rows, and its first column, which is all that a file without rows has to show.
TABLES: dict[str, tuple[Any, str]] = {
    "subjects.tsv": (subject_rows, "id"),
    "embeddings.tsv": (embedding_rows, "id"),
    "sites.tsv": (site_summaries, "site"),
    "site_findings.tsv": (lambda results: map(asdict, results.findings), "site"),
    "accuracy.tsv": (accuracy_rows, "group"),
    "edges.tsv": (edge_rows, "edge"),
    "cluster_associations.tsv": (
        lambda results: results.clusters.associations if results.clusters else [],
        "variable",
    ),
    "problems.tsv": (problem_rows, "problem"),
}


def summary(results: Results) -> Row:
    cohort, clusters = results.inputs.cohort, results.clusters
    return {
        "notice": NOTICE,
        "version": __version__,
        "model": results.model.name,
        "atlas": results.model.atlas.name,
        "method": results.method,
        "notes": results.notes,
        "scans": len(cohort),
        "subjects": len(set(cohort.ids)),
        "sites": len(set(cohort.sites) - {None}),
        "flagged": sum(bool(one.flags) for one in results.assessments),
        "flags": dict(Counter(flag for one in results.assessments for flag in one.flags).most_common()),
        "site_findings": [asdict(finding) for finding in results.findings],
        "duplicates": [[cohort.ids[row] for row in group] for group in results.duplicates],
        "motion": _fields(results.motion, without=("correlations",)),
        "accuracy": results.accuracy,
        "clusters": clusters
        and {"sizes": np.bincount(clusters.labels).tolist()}
        | (_fields(clusters, without=("labels", "coordinates")) or {}),
        "explanation": _fields(results.explanation, without=("attributions", "importances")),
        "unreadable": [{"file": name, "reason": why} for name, why in results.inputs.unreadable.items()],
        "rows_without_subject": results.inputs.rows_without_subject,
        "subjects_without_row": results.inputs.subjects_without_row,
    }


def write_table(file: TextIO, rows: Iterable[Row], first_column: str) -> None:
    """The notice is a column, since a line above the header would trip most programs that read TSV."""
    writer, count = csv.writer(file, "excel-tab", lineterminator="\n"), 0
    for count, row in enumerate(rows, 1):
        if count == 1:
            writer.writerow([*row, "notice"])
        writer.writerow([*map(_cell, row.values()), SHORT_NOTICE])
    if not count:
        writer.writerow([first_column, "notice"])


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    text = "n/a" if value is None else " ".join(value) if isinstance(value, list) else str(value)
    # One row a line, whatever a name holds; and a spreadsheet would run text that starts like a formula.
    text = " ".join(text.replace("\t", " ").splitlines())
    return f"'{text}" if isinstance(value, str) and text.lstrip().startswith(FORMULA_STARTS) else text


def _fields(source: Any, without: Sequence[str]) -> Row | None:
    return source and {name: value for name, value in vars(source).items() if name not in without}


def _known(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _median(values: np.ndarray) -> float | None:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if len(known) else None
