"""The README of a connectome checkpoint, and its tables of results."""

from typing import Any

import numpy as np

from cortexserve.cohort import Cohort
from models.connectome.base import NOTICE, ConnectomeModel


def describe_subjects(cohort: Cohort) -> dict[str, Any]:
    """Whom a model was trained on, as counts and ranges."""
    sex, age = cohort.phenotype.get("sex", np.array([], str)), cohort.phenotype.get("age", np.array([]))
    ages = age[np.isfinite(age)] if age.dtype.kind in "fiu" else []
    return {
        "scans": len(cohort),
        "subjects": len(set(cohort.ids)),
        "asd": int((cohort.labels == 1).sum()),
        "controls": int((cohort.labels == 0).sum()),
        "sites": len(set(cohort.sites) - {None}),
        "male": int((sex == "M").sum()),
        "female": int((sex == "F").sum()),
        "age_range": [float(min(ages)), float(max(ages))] if len(ages) else None,
    }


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
    lines = [
        f"| {name} | {row['scans']} | {_interval(row, 'accuracy')} | {_interval(row, 'auc')} "
        f"| {row['majority_rate']:.3f} |"
        for name, row in rows.items()
        if row
    ]
    header = [
        "| Subjects | Scans | Accuracy (95% CI) | AUC (95% CI) | Majority rate |",
        "|---|---|---|---|---|",
    ]
    r2 = (
        f"Reconstruction R² against the training subjects' mean connectome: {report['reconstruction_r2']:.3f}"
    )
    return "\n".join([*header, *lines, "", r2] if lines else [r2])


def _interval(figures: dict[str, Any], name: str) -> str:
    if figures[name] is None:
        return "n/a"
    low, high = figures[f"{name}_interval"]
    return f"{figures[name]:.3f} ({low:.3f} to {high:.3f})"


def connectome_readme(model: ConnectomeModel, metrics: dict[str, Any]) -> str:
    """`metrics` has `training_subjects`, and may have `held_out` and `cross_validation`."""
    people = metrics["training_subjects"]
    sex = f"{people['male']} male, {people['female']} female" if people["male"] + people["female"] else None
    ages = "{:.1f} to {:.1f} years".format(*people["age_range"]) if people["age_range"] else None
    titles = {"held_out": "Held-out subjects", "cross_validation": "Cross-validation"}
    results = "".join(
        f"## {titles[name]}\n\n{results_table(metrics[name])}\n\n" for name in titles if name in metrics
    )
    score = ", and scores their likeness to the training subjects with ASD" if model.scored else ""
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
| Diagnosis | {people["asd"]} ASD, {people["controls"]} controls |
| Sex | {sex or "not recorded"} |
| Age | {ages or "not recorded"} |

Results may not hold for other ages, another balance of the sexes, other scanners or other preprocessing.
The weights hold the mean connectomes of these subjects and of their sites, so the data's terms of use apply.

{results}"""
