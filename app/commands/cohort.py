"""`cortexserve cohort`."""

import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, echo

from cortexserve.errors import CortexServeError, InputError
from cortexserve.files import replacing

if TYPE_CHECKING:
    from app.report.analysis import Results

REPORT, SUMMARY = "report.html", "summary.json"
MOST_LISTED = 20


def cohort(
    files: Annotated[list[Path], Argument(help="Connectome files, folders of them, or a cohort .npz.")],
    out: Annotated[Path, Option(help="The folder for the tables and the report.")],
    phenotype: Annotated[Path | None, Option(help="A table of ids with diagnosis, site, age, sex.")] = None,
    connectome: Annotated[
        str | None,
        Option(
            "--checkpoint",
            "--connectome",
            help="A checkpoint folder, hf://owner/repo or networks. By default tangent is fitted on FILES.",
        ),
    ] = None,
    offsets: Annotated[
        str | None,
        Option(
            help="Whom site offsets are estimated from: all (default), controls, or none (with a checkpoint)."
        ),
    ] = None,
    values: Annotated[str | None, Option(help="r or z, where the files do not show it.")] = None,
    order: Annotated[str, Option(help="auto, upper, lower, upper-17 or lower-17.")] = "auto",
    atlas_image: Annotated[Path | None, Option(help="For images. By default nilearn downloads one.")] = None,
    tr: Annotated[float | None, Option(help="For images: seconds between volumes.")] = None,
    confounds: Annotated[bool, Option(help="For images: regress the confounds beside them.")] = True,
    device: Annotated[str, Option(help="For a cortex checkpoint: auto, cpu or cuda:N.")] = "auto",
    seed: Annotated[int, Option(min=0, max=2**32 - 1)] = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier results in --out.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """QC, subtypes, scores and top edges of a cohort, as TSV tables and an HTML report. Research only."""
    import msgspec
    from rich.console import Console
    from rich.progress import Progress

    from app.report.analysis import analyse
    from app.report.inputs import ReaderOptions, read_inputs
    from app.report.tables import TABLES, summary
    from cortexserve.connectomes.phenotype import read_phenotype
    from models.connectome.loading import load_connectome_model
    from models.connectome.offsets import OFFSETS
    from models.devices import choose_device

    outputs = [out / name for name in (*TABLES, SUMMARY, REPORT)]
    tables = [phenotype] if phenotype else []
    if offsets not in (None, *OFFSETS):
        raise InputError(f"--offsets must be one of {', '.join(OFFSETS)}.")
    _check_outputs(outputs, [*files, *tables], overwrite)
    table = read_phenotype(phenotype) if phenotype else None
    model = load_connectome_model(connectome, choose_device(device)) if connectome else None

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Reading")

        def progress(stage: str, done: int, total: int) -> None:
            if not console.is_terminal and stage != bar.tasks[0].description:
                print(f"{stage}...", file=sys.stderr)
            # An unfinished step more keeps the bar from stopping its clock at the end of a stage.
            bar.update(task, description=stage, completed=done, total=total + (done == total))

        try:
            inputs = read_inputs(
                files,
                table,
                ReaderOptions(values, order, tr, confounds, atlas_image),
                model.atlas if model else None,
                exclude=[*tables, *outputs],
                progress=lambda done, total: progress("Reading", done, total),
            )
        except CortexServeError as error:
            raise type(error)(_as_flags(error.detail), error.code) from error
        inputs.unreadable = {name: _as_flags(reason) for name, reason in inputs.unreadable.items()}
        results = analyse(inputs, model, offsets=offsets, seed=seed, progress=progress)
        progress("Writing", 0, 1)
        found = summary(results) | {"report": str(out / REPORT)}
        text = msgspec.json.format(msgspec.json.encode(found)).decode()
        _check_outputs(outputs, [], overwrite)  # Another run may have finished meanwhile.
        _write(out, results, text)
    echo(text.encode() if as_json else "\n".join(map(_printable, _describe(found))))


def _check_outputs(outputs: Sequence[Path], inputs: Sequence[Path], overwrite: bool) -> None:
    folder, existing = outputs[0].parent, [path for path in outputs if path.exists()]
    if not next(path for path in (folder, *folder.absolute().parents) if path.exists()).is_dir():
        raise InputError("--out must be a folder, but it is a file or lies under one.")
    given = {path.resolve() for path in inputs}
    for path in existing:
        if path.resolve() in given:
            raise InputError(f"The input {path} has the name of an output. Choose another --out.")
    if existing and not overwrite:
        raise InputError(f"{existing[0]} exists. Choose another --out, or replace it with --overwrite.")


def _write(out: Path, results: "Results", summary: str) -> None:
    """No file is moved into place until all are written, so a failure leaves earlier results whole."""
    from app.report.page import render_report
    from app.report.tables import TABLES, write_table

    texts = {REPORT: render_report(results), SUMMARY: f"{summary}\n"}
    with ExitStack() as stack:
        for name, text in texts.items():
            stack.enter_context(replacing(out / name)).write_text(text, "utf-8")
        for name, (rows, first_column) in TABLES.items():
            with stack.enter_context(replacing(out / name)).open("w", encoding="utf-8", newline="") as file:
                write_table(file, rows(results), first_column)


def _describe(found: dict[str, Any]) -> list[str]:
    lines = [f"{found['scans']:,} scans were read. {found['method']}"]
    for failure in found["unreadable"][:MOST_LISTED]:
        lines.append(f"Unreadable: {failure['file']}: {failure['reason']}")
    if len(found["unreadable"]) > MOST_LISTED:
        lines.append(f"problems.tsv lists all {len(found['unreadable']):,} unreadable files.")
    for kind, names in {
        "Phenotype rows that match no subject": found["rows_without_subject"],
        "Subjects with no phenotype row": found["subjects_without_row"],
    }.items():
        if names:
            more = ", ..." * (len(names) > MOST_LISTED)
            lines.append(f"{kind} ({len(names):,}): {', '.join(names[:MOST_LISTED])}{more}")
    counts = ", ".join(f"{flag} {count:,}" for flag, count in found["flags"].items())
    lines.append(f"Flagged scans: {found['flagged']:,}" + f" ({counts})" * bool(counts))
    if found["site_findings"]:
        lines.append(f"Findings for whole sites: {len(found['site_findings']):,}")
    if found["clusters"]:
        lines.append(found["clusters"]["finding"])
    pooled = (found["accuracy"] or {}).get("pooled")
    if pooled and pooled["auc_interval"]:
        low, high = pooled["auc_interval"]
        lines.append(f"AUC {pooled['auc']:.3f} ({low:.3f} to {high:.3f}), accuracy {pooled['accuracy']:.3f}")
    return [*lines, *found["notes"], f"Report: {found['report']}", found["notice"]]


def _as_flags(message: str) -> str:
    """A message that names the reader's options as a request's fields, with flags in their place."""
    return re.sub(r"\b(values|order)=", r"--\1 ", message)


def _printable(line: str) -> str:
    """A name may hold a terminal's control codes, or letters that it cannot show."""
    encoding = sys.stdout.encoding or "utf-8"
    line = line.encode(encoding, "replace").decode(encoding)
    return "".join(character if character.isprintable() else "?" for character in line)
