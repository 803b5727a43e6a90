"""The HTML report: one file, with no script and nothing to fetch."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from app.report import figures
from app.report.figures import BLUE, RED, Plot
from models.connectome import Results, Target
from models.connectome.analysis.wording import MEASURES, listing
from models.connectome.qc import FLAGS
from models.connectome.tangent.fit import mean_edges
from models.connectome.target import AUTISM

CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
MOST_FLAGGED, MOST_TO_REVIEW, MOST_EDGES, MOST_NETWORKS = 60, 6, 20, 20
LEAST_T = 5.0  # The colours reach at least this far, so that chance looks pale.

Row = dict[str, Any]


def render_report(results: Results) -> str:
    cohort, summary, atlas = results.cohort, results.summary, results.model.atlas
    described, subjects = summary["target"] or AUTISM.describe(), _rows(results.tables["subjects"])
    target = Target(described["name"], described["groups"] and tuple(described["groups"]))
    worst_first = sorted(range(len(cohort)), key=lambda row: -(subjects[row]["review_score"] or 0))
    flagged = [row for row in worst_first if _has_own_fault(subjects[row])]
    others = [row for row in worst_first if not _has_own_fault(subjects[row])]
    sizes = Counter(atlas.networks)
    order = np.argsort([list(sizes).index(network) for network in atlas.networks], kind="stable")
    bands = list(zip(sizes, sizes.values(), figures.COLOURS, strict=False))

    def cards(rows: list[int]) -> list[Row]:
        return [subjects[row] | {"matrix": figures.matrix(cohort.vectors[row], order)} for row in rows]

    environment = Environment(
        loader=PackageLoader("app.report", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "p": _p}
    top_edges = results.tables["edges"].dropna(subset="attribution").head(MOST_EDGES)
    files, sound = results.tables["files"], results.harmonised if len(results.harmonised) else cohort
    return environment.get_template("report.html").render(
        summary=summary,
        target=target,
        measure=MEASURES[target.measure],
        tables={name: _rows(results.tables[name]) for name in ("sites", "accuracy", "baselines", "networks")},
        analysed=next(step for step in summary["flow"] if step["step"] == "Analysed"),
        passed_over=_rows(files[files["status"] == "passed_over"]),
        site_titles=_site_titles(results.tables["sites"], target),
        policy=CONTENT_POLICY,
        date=datetime.now(UTC).date(),
        meanings=FLAGS,
        largest_z=figures.LARGEST_Z,
        shade=figures.shade,
        ramp=", ".join(map(figures.shade, np.linspace(-1, 1, 11))),
        bands=bands if 1 < len(sizes) <= MOST_NETWORKS else [],
        ranked=bool(results.model.reference),
        subjects=subjects,
        own_flags=len(flagged),
        flagged=cards(flagged[:MOST_FLAGGED]),
        others=cards(others[: MOST_TO_REVIEW if results.model.reference else MOST_FLAGGED]),
        mean_matrix=figures.matrix(mean_edges(sound.vectors), order),
        readings=Counter(cohort.read_as).most_common(),
        qc_plots=_qc_plots(subjects),
        embedding_plots=_embedding_plots(results, subjects, target),
        prediction_plots=_prediction_plots(results, target),
        top_edges=_rows(top_edges),
        brain=_brain(results, top_edges, "attribution"),
        **(_effects(results, order) if summary["effects"] else {}),
    )


def _has_own_fault(scan: Row) -> bool:
    return any(FLAGS[flag].severity != "note" for flag in scan["flags"])


def _site_titles(sites: pd.DataFrame, target: Target) -> dict[str, str]:
    titles = {"scans": "Scans", "people": "People", "analysed": "Scans analysed"}
    titles |= dict(zip(("cases", "controls"), target.groups or (), strict=False))
    titles |= {"median_target": f"Median {target.name}", "flagged": "Flagged", "median_z": "Median z"}
    titles |= {"median_timepoints": "Median time points", "median_fd": "Median FD (mm)"}
    return {name: title for name, title in titles.items() if name in sites and sites[name].fillna(0).any()}


def _rows(table: pd.DataFrame) -> list[Row]:
    """With None for what is unknown."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _qc_plots(subjects: list[Row]) -> dict[str, Plot]:
    """The error against what usually drives it."""
    plots, groups = {}, ["flagged" if row["severity"] in ("warning", "broken") else None for row in subjects]
    for column, name in {"n_timepoints": "Time points", "mean_fd": "Mean FD (mm)"}.items():
        points = np.array([[row[column], row["z"]] for row in subjects], float)
        known = np.flatnonzero(np.isfinite(points).all(axis=1))
        if len(set(points[known, 0])) > 1:
            shown = [groups[row] for row in known]
            plots[name] = figures.scatter(points[known], shown, (name, "Error (z)"), {"flagged": RED})
    return plots


def _embedding_plots(results: Results, subjects: list[Row], target: Target) -> dict[str, Plot]:
    if results.coordinates is None:
        return {}
    kept = np.flatnonzero(~np.isnan(results.coordinates[:, 0]))
    names = "First principal axis", "Second principal axis"
    shown = [subjects[row] for row in kept]
    groupings = [
        ("By site", [row["site"] for row in shown], None),
        ("By cluster", [f"cluster {row['cluster']:.0f}" for row in shown], None),
        ("By group", [row["observed"] for row in shown] if target.groups else [], _colours(target)),
    ]
    return {
        title: figures.scatter(results.coordinates[kept], groups, names, colours)
        for title, groups, colours in groupings
        if len(set(groups)) > 1
    }


def _colours(target: Target) -> dict[str, str]:
    return dict(zip(target.groups or (), (RED, BLUE), strict=False))


def _prediction_plots(results: Results, target: Target) -> dict[str, tuple[Plot, str]]:
    """Each with its caption."""
    scans, result, plots = results.tables["subjects"], results.summary["result"], {}
    if not results.summary["accuracy"]:
        return {}
    how = {"observed": "first" if target.groups else "mean", "prediction": "mean", "site": "first"}
    people = scans[scans["score"].notna()].groupby("person").agg(how)
    observed, predicted = people["observed"].to_numpy(), people["prediction"].to_numpy()
    if result:
        null = results.tables["permutations"]["value"].to_numpy()
        picture = figures.permutations(null, result["value"], f"{MEASURES[target.measure]} within sites")
        plots["The permutation distribution"] = picture, "p is the share of shuffles that reach the red line."
    if not target.groups:
        points, sites = np.column_stack([observed, predicted]), [row["site"] for row in _rows(people)]
        picture = figures.scatter(points, sites, ("Observed", "Predicted"), diagonal=True)
        return plots | {"Predicted against observed": (picture, "Differences between sites add to this fit.")}
    if len(set(observed)) == 2:
        picture = figures.roc(observed == target.groups[0], predicted)
        plots["The ROC curve"] = picture, "Over all people. The dashed line is chance."
    picture = figures.histogram(predicted, list(observed), "Predicted probability", _colours(target))
    return plots | {"The predictions": (picture, f"The probability of {target.groups[0]}.")}


def _effects(results: Results, order: np.ndarray) -> Row:
    edges, networks = results.tables["edges"], results.tables["networks"]
    clearest, t = edges.nsmallest(MOST_EDGES, "p"), edges.sort_values("edge")["t"].to_numpy()
    names = list(dict.fromkeys(results.model.atlas.networks))
    pairs = {frozenset((row["network_1"], row["network_2"])): row for row in _rows(networks)}
    grid = {one: [pairs.get(frozenset((one, other))) for other in names] for one in names}
    largest = float(np.ceil(np.fmax.reduce(np.abs(t), initial=LEAST_T)))
    return {
        "adjusted_for": listing(["site", *results.summary["options"]["covariates"]]),
        "clearest": _rows(clearest),
        "effect_digits": int(np.clip(2 - np.log10(np.fmax(edges["effect"].abs().max(), 1e-9)), 2, 9)),
        "effect_brain": _brain(results, clearest[clearest["q_fdr"] < 0.05], "effect"),
        "t_matrix": figures.matrix(t, order, largest),
        "largest_t": largest,
        "largest_network_t": np.fmax.reduce(networks["t"].abs().to_numpy(), initial=LEAST_T),
        "grid": grid if 1 < len(names) <= MOST_NETWORKS else None,
    }


def _brain(results: Results, edges: pd.DataFrame, signed: str) -> str | None:
    atlas, signs = results.model.atlas, np.sign(edges[signed].to_numpy())
    if edges.empty or atlas.centroids is None:
        return None
    return figures.glass_brain(atlas, edges["edge"].to_numpy(), signs)


def _p(value: float | None) -> str:
    return "< 0.001" if value is not None and value < 0.001 else _number(value, 3)


def _number(value: float | None, decimals: int = 0) -> str:
    return "–" if value is None else f"{value:z,.{decimals}f}".replace("-", "−")
