"""The HTML report: one file, with no script and nothing to fetch."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from app.report import figures
from app.report.figures import BLUE, RED, Plot
from models.connectome import Results
from models.connectome.qc import FLAGS
from models.connectome.tangent.fit import mean_edges

CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
MOST_FLAGGED, MOST_TO_REVIEW = 60, 6
DIAGNOSIS_COLOURS = {"ASD": RED, "control": BLUE}

Row = dict[str, Any]


def render_report(results: Results) -> str:
    cohort, model, summary = results.cohort, results.model, results.summary
    subjects = _rows(results.tables["subjects"])
    worst_first = sorted(range(len(cohort)), key=lambda row: -(subjects[row]["review_score"] or 0))
    flagged = [row for row in worst_first if subjects[row]["flags"]]
    others = [row for row in worst_first if not subjects[row]["flags"]]
    if model.reference:
        others = others[:MOST_TO_REVIEW]

    def cards(rows: list[int]) -> list[Row]:
        return [
            subjects[row] | {"matrix": figures.matrix(cohort.vectors[row])} for row in rows[:MOST_FLAGGED]
        ]

    environment = Environment(
        loader=PackageLoader("app.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = _number
    explanation = summary["explanation"] if model.atlas.centroids is not None else None
    return environment.get_template("report.html").render(
        summary=summary,
        policy=CONTENT_POLICY,
        date=datetime.now(UTC).date(),
        meanings=FLAGS,
        largest_z=figures.LARGEST_Z,
        ranked=bool(model.reference),
        out_of_fold=subjects[0]["fold"] is not None,
        subjects=subjects,
        flagged=cards(flagged),
        others=cards(others),
        mean_matrix=figures.matrix(mean_edges(cohort.vectors)),
        sites=_rows(results.tables["sites"]),
        accuracy=_rows(results.tables["accuracy"]),
        readings=Counter(cohort.read_as).most_common(),
        qc_plots=_qc_plots(subjects),
        embedding_plots=_embedding_plots(results, subjects),
        score_plot=_score_plot(subjects),
        brain=explanation and figures.glass_brain(model.atlas, explanation["edges"]),
    )


def _rows(table: pd.DataFrame) -> list[Row]:
    """With None for what is unknown."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _qc_plots(subjects: list[Row]) -> dict[str, Plot]:
    """The error against what usually drives it."""
    plots, groups = {}, ["flagged" if row["flags"] else None for row in subjects]
    for column, name in {"n_timepoints": "Time points", "mean_fd": "Mean FD (mm)"}.items():
        points = np.array([[row[column], row["z"]] for row in subjects], float)
        known = np.flatnonzero(np.isfinite(points).all(axis=1))
        if len(set(points[known, 0])) > 1:
            shown = [groups[row] for row in known]
            plots[name] = figures.scatter(points[known], shown, (name, "Error (z)"), {"flagged": RED})
    return plots


def _embedding_plots(results: Results, subjects: list[Row]) -> dict[str, Plot]:
    if results.coordinates is None:
        return {}
    points, names = results.coordinates, ("First principal axis", "Second principal axis")
    groupings = {
        "By site": ([row["site"] for row in subjects], None),
        "By cluster": ([f"cluster {row['cluster']}" for row in subjects], None),
        "By diagnosis": ([row["diagnosis"] for row in subjects], DIAGNOSIS_COLOURS),
    }
    return {
        title: figures.scatter(points, groups, names, colours)
        for title, (groups, colours) in groupings.items()
        if any(groups)
    }


def _score_plot(subjects: list[Row]) -> Plot | None:
    scores = np.array([row["asd_score"] for row in subjects], float)
    if np.isnan(scores).all():
        return None
    return figures.histogram(scores, [row["diagnosis"] for row in subjects], "ASD score", DIAGNOSIS_COLOURS)


def _number(value: float | None, decimals: int = 0) -> str:
    return "–" if value is None else f"{value:z,.{decimals}f}".replace("-", "−")
