"""Every file that an analysis gives, as a folder or as one zip."""

import io
import zipfile
from pathlib import Path

import msgspec

from app.report.page import render_report
from app.report.tsv import write_tsv
from cortexserve.cohort import write_cohort
from models.checkpoints import CONFIG, METRICS, README, WEIGHTS
from models.connectome import Results
from models.connectome.analysis.tables import TABLES
from models.connectome.loading import save_connectome_model

REPORT, SUMMARY, EXCLUDE, HARMONISED, MODEL = (
    "report.html",
    "summary.json",
    "exclude.tsv",
    "harmonised.npz",
    "model",
)
NAMES = [
    *(f"{table}.tsv" for table in TABLES),
    HARMONISED,
    *(f"{MODEL}/{name}" for name in (WEIGHTS, METRICS, README, CONFIG)),
    SUMMARY,
    REPORT,
]


def write_outputs(folder: Path, results: Results, **more: str) -> None:
    """Those of NAMES that apply: the model only if it was fitted. `more` is added to the summary."""
    summary = results.summary
    (folder / REPORT).write_text(render_report(results), "utf-8")
    (folder / SUMMARY).write_bytes(msgspec.json.format(msgspec.json.encode(summary | more)) + b"\n")
    for name, table in results.tables.items():
        write_tsv(folder / f"{name}.tsv", table)
    write_cohort(folder / HARMONISED, results.harmonised)
    if summary["fitted"]:
        metrics = {name: summary[name] for name in ("result", "accuracy", "options", "flow")}
        terms = (
            "The weights hold the mean connectomes of the study's sites, so the data's terms of use apply."
        )
        paragraphs = ["# tangent", summary["notice"], summary["methods"]["text"], *summary["findings"], terms]
        save_connectome_model(folder / MODEL, results.model, metrics, "\n\n".join(paragraphs))


def zip_outputs(scratch: Path, results: Results) -> bytes:
    write_outputs(scratch, results)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compresslevel=1) as archive:
        for name in (name for name in NAMES if (scratch / name).exists()):
            is_text = not name.endswith((HARMONISED, WEIGHTS))
            archive.write(scratch / name, name, zipfile.ZIP_DEFLATED if is_text else zipfile.ZIP_STORED)
    return file.getvalue()
