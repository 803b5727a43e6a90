"""Every file that an analysis gives, as a folder or as one zip."""

import io
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import msgspec
import pandas as pd

from app.report.page import render_report
from cortexserve.cohort import write_cohort
from cortexserve.files import replacing
from models.checkpoints import CONFIG, METRICS, README, WEIGHTS
from models.connectome import Results
from models.connectome.analysis.tables import TABLES
from models.connectome.loading import save_connectome_model

REPORT, SUMMARY, EXCLUDE = "report.html", "summary.json", "exclude.tsv"
HARMONISED, MODEL = "harmonised.npz", "model"
NAMES = [
    *(f"{table}.tsv" for table in TABLES),
    HARMONISED,
    *(f"{MODEL}/{name}" for name in (WEIGHTS, METRICS, README, CONFIG)),
    SUMMARY,
    REPORT,
]
TERMS = "The weights hold the mean connectomes of the study's sites, so the data's terms of use apply."
SHORT_NOTICE = "research only, not diagnosis"
FORMULA_STARTS = ("=", "+", "-", "@")


def write_outputs(folder: Path, results: Results) -> None:
    """Those of NAMES that apply: the model only if it was fitted."""
    summary = results.summary
    (folder / REPORT).write_text(render_report(results), "utf-8")
    (folder / SUMMARY).write_bytes(msgspec.json.format(msgspec.json.encode(summary)) + b"\n")
    for name, table in results.tables.items():
        write_tsv(folder / f"{name}.tsv", table)
    write_cohort(folder / HARMONISED, results.harmonised)
    if summary["fitted"]:
        metrics = {name: summary[name] for name in ("result", "accuracy", "options", "flow")}
        paragraphs = ["# tangent", summary["notice"], summary["methods"]["text"], *summary["findings"], TERMS]
        save_connectome_model(folder / MODEL, results.model, metrics, "\n\n".join(paragraphs))


def replace_outputs(folder: Path, paths: Sequence[Path], results: Results) -> None:
    """No file is moved into place until all are written, so a failure leaves earlier results whole."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
        write_outputs(Path(scratch), results)
        for path in paths:
            if (written := scratch / path.relative_to(folder)).exists():
                with replacing(path) as place:
                    written.replace(place)
            else:  # An earlier run's model does not belong to these results.
                path.unlink(missing_ok=True)


def zip_outputs(scratch: Path, results: Results) -> bytes:
    write_outputs(scratch, results)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compresslevel=1) as archive:
        for name in (name for name in NAMES if (scratch / name).exists()):
            is_text = not name.endswith((HARMONISED, WEIGHTS))
            archive.write(scratch / name, name, zipfile.ZIP_DEFLATED if is_text else zipfile.ZIP_STORED)
    return file.getvalue()


def write_tsv(file: Path | TextIO, table: pd.DataFrame) -> None:
    """The notice is a column, since a line above the header would trip most programs that read TSV."""
    texts = {name: table[name].map(_cell, "ignore") for name in table.select_dtypes(exclude="number")}
    table.assign(**texts, notice=SHORT_NOTICE).to_csv(
        file, sep="\t", na_rep="n/a", float_format="%.6g", index=False, lineterminator="\n"
    )


def _cell(value: Any) -> str:
    text = " ".join(value) if isinstance(value, list) else str(value)
    # One row a line, whatever a name holds; and a spreadsheet would run text that starts like a formula.
    text = " ".join(text.replace("\t", " ").splitlines())
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text
