"""The HTML report: one file, with no script and nothing to fetch."""

from collections import Counter
from datetime import UTC, datetime

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from app.report import figures, tables
from app.report.analysis import Results
from app.report.figures import BLUE, RED, Plot
from models.connectome.qc import FLAGS
from models.connectome.tangent.fit import mean_edges

CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
MOST_FLAGGED, MOST_TO_REVIEW = 60, 6
DIAGNOSIS_COLOURS = {"ASD": RED, "control": BLUE}


def render_report(results: Results) -> str:
    cohort, model = results.inputs.cohort, results.model
    subjects = tables.subject_rows(results)
    worst_first = sorted(range(len(cohort)), key=lambda row: -(subjects[row]["review_score"] or 0))
    flagged = [row for row in worst_first if subjects[row]["flags"]]
    others = [row for row in worst_first if not subjects[row]["flags"]]
    if model.reference:
        others = others[:MOST_TO_REVIEW]

    def cards(rows: list[int]) -> list[tables.Row]:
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
    explanation = results.explanation if model.atlas.centroids is not None else None
    return environment.get_template("report.html").render(
        summary=tables.summary(results),
        policy=CONTENT_POLICY,
        date=datetime.now(UTC).date(),
        meanings=FLAGS,
        largest_z=figures.LARGEST_Z,
        ranked=bool(model.reference),
        out_of_fold=results.folds is not None,
        subjects=subjects,
        flagged=cards(flagged),
        others=cards(others),
        mean_matrix=figures.matrix(mean_edges(cohort.vectors)),
        sites=list(tables.site_summaries(results)),
        accuracy=list(tables.accuracy_rows(results)),
        readings=Counter(cohort.read_as).most_common(),
        qc_plots=_qc_plots(subjects),
        embedding_plots=_embedding_plots(results, subjects),
        score_plot=_score_plot(subjects),
        brain=explanation and figures.glass_brain(model.atlas, explanation.edges),
    )


def _qc_plots(subjects: list[tables.Row]) -> dict[str, Plot]:
    """The error against what usually drives it."""
    plots, groups = {}, ["flagged" if row["flags"] else None for row in subjects]
    for column, name in {"n_timepoints": "Time points", "mean_fd": "Mean FD (mm)"}.items():
        points = np.array([[row[column], row["z"]] for row in subjects], float)
        known = np.flatnonzero(np.isfinite(points).all(axis=1))
        if len(set(points[known, 0])) > 1:
            shown = [groups[row] for row in known]
            plots[name] = figures.scatter(points[known], shown, (name, "Error (z)"), {"flagged": RED})
    return plots


def _embedding_plots(results: Results, subjects: list[tables.Row]) -> dict[str, Plot]:
    if not results.clusters:
        return {}
    points, names = results.clusters.coordinates, ("First principal axis", "Second principal axis")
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


def _score_plot(subjects: list[tables.Row]) -> Plot | None:
    scores = np.array([row["asd_score"] for row in subjects], float)
    if np.isnan(scores).all():
        return None
    return figures.histogram(scores, [row["diagnosis"] for row in subjects], "ASD score", DIAGNOSIS_COLOURS)


def _number(value: float | None, decimals: int = 0) -> str:
    return "–" if value is None else f"{value:z,.{decimals}f}".replace("-", "−")
