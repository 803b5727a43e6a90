"""The README of a connectome checkpoint, and its tables of results."""

from typing import Any

import numpy as np

from cortexserve.cohort import Cohort
from models.connectome.base import NOTICE, ConnectomeModel
from models.connectome.target import Target

GROUP_FIGURES = {
    "accuracy": "Accuracy (95% CI)",
    "auc": "AUC (95% CI)",
    "majority_rate": "Majority rate",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
}
MEASURE_FIGURES = {"r": "r (95% CI)", "mae": "Mean error (95% CI)", "mae_of_mean": "The mean's error"}


def describe_subjects(cohort: Cohort, target: Target) -> dict[str, Any]:
    """Whom a model was trained on, as counts and ranges."""
    sex, age = cohort.phenotype.get("sex", np.array([], str)), cohort.phenotype.get("age", np.array([]))
    ages = age[np.isfinite(age)] if age.dtype.kind in "fiu" else []
    return {
        "scans": len(cohort),
        "subjects": len(set(cohort.people)),
        "target": _describe_target(cohort, target),
        "sites": len(set(cohort.sites) - {None}),
        "male": int((sex == "M").sum()),
        "female": int((sex == "F").sum()),
        "age_range": [float(min(ages)), float(max(ages))] if len(ages) else None,
    }


def _describe_target(cohort: Cohort, target: Target) -> str:
    values = target.values(cohort)
    if np.isnan(values).all():
        return "none"
    if not target.groups:
        return f"{target.name}, from {np.nanmin(values):g} to {np.nanmax(values):g}"
    case, control = target.groups
    return f"{target.name}: {(values == 1).sum()} {case}, {(values == 0).sum()} {control}"


def results_table(report: dict[str, Any]) -> str:
    """Markdown for a report from `summarise` or `cross_validate`."""
    sites = report.get("sites_left_out") or {}
    rows = {
        "All": report["pooled"],
        **{f"Fold {number}": figures for number, figures in report["by_fold"].items()},
        **{f"Sex {sex}": report["by_sex"].get(sex) for sex in "MF"},
        "Sites left out, no offset": sites.get("without_offset"),
        "Sites left out, own offset": sites.get("with_offset"),
        "Ridge on the edges": report.get("ridge_baseline"),
    }
    r2 = report["reconstruction_r2"]
    last = f"Reconstruction R² against the training subjects' mean connectome: {r2:.3f}"
    if not report["pooled"]:
        return last
    measure, titles = ("AUC", GROUP_FIGURES) if "auc" in report["pooled"] else ("r", MEASURE_FIGURES)
    table = [["Subjects", "Scans", *titles.values()], ["---"] * (2 + len(titles))]
    table += [
        [name, str(row["scans"]), *(_figure(row, key) for key in titles)] for name, row in rows.items() if row
    ]
    parts = ["\n".join(f"| {' | '.join(cells)} |" for cells in table)]
    if report["within_sites"] is not None:
        parts.append(f"{measure} within sites, which site alone cannot raise: {report['within_sites']:.3f}")
    return "\n\n".join([*parts, last])


def _figure(figures: dict[str, Any], name: str) -> str:
    if figures[name] is None:
        return "n/a"
    interval = figures.get(f"{name}_interval")
    return f"{figures[name]:.3f}" + (" ({:.3f} to {:.3f})".format(*interval) if interval else "")


def connectome_readme(model: ConnectomeModel, metrics: dict[str, Any]) -> str:
    """`metrics` has `training_subjects`, and may have `held_out` and `cross_validation`."""
    people = metrics["training_subjects"]
    sex = f"{people['male']} male, {people['female']} female" if people["male"] + people["female"] else None
    ages = "{:.1f} to {:.1f} years".format(*people["age_range"]) if people["age_range"] else None
    titles = {"held_out": "Held-out subjects", "cross_validation": "Cross-validation"}
    results = "".join(
        f"## {titles[name]}\n\n{results_table(metrics[name])}\n\n" for name in titles if name in metrics
    )
    score = f", and predicts {model.target.title}" if model.scored else ""
    covariates = ", ".join(model.describe()["covariates"])
    return f"""---
library_name: cortexserve
tags: [fmri, connectome, research]
---

# {model.name}

{NOTICE}

It embeds and reconstructs resting-state connectomes{score}.
The input is Fisher z between the {model.atlas.n_parcels} parcels of the atlas `{model.atlas.name}`.
To serve it, set `CORTEXSERVE_CONNECTOME` to its folder or its `hf://` name.

## Training subjects

| | |
|---|---|
| Scans | {people["scans"]}, of {people["subjects"]} subjects at {people["sites"]} named sites |
| Target | {people["target"]} |
| Adjusted for | {covariates or "site alone"} |
| Sex | {sex or "not recorded"} |
| Age | {ages or "not recorded"} |

Results may not hold for other ages, another balance of the sexes, other scanners or other preprocessing.
The weights hold the mean connectomes of these subjects and of their sites, so the data's terms of use apply.

{results}"""
