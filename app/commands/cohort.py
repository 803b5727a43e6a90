"""QC, subtypes, scores and top edges of a cohort, as TSV tables and an HTML report. Research only."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cortexserve.commandline import Parser, between, progress_bar
from cortexserve.connectomes.options import add_reading_options, reading_options
from cortexserve.errors import InputError
from cortexserve.files import replacing

if TYPE_CHECKING:
    from models.connectome import Results

REPORT, SUMMARY = "report.html", "summary.json"
MOST_LISTED = 20


def add_options(parser: Parser) -> None:
    add = parser.add_argument
    parser.add_paths("files", "connectome files, folders of them, or a cohort .npz")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for the tables and the report")
    add("--phenotype", type=Path, metavar="TABLE", help="a table of ids with diagnosis, site, age and sex")
    add(
        "--checkpoint",
        "--connectome",
        help="a checkpoint folder, hf://owner/repo or networks; by default tangent is fitted on the files",
    )
    add(
        "--offsets",
        choices=("all", "controls", "none"),
        help="whom site offsets are estimated from: all by default; none needs a checkpoint",
    )
    add_reading_options(add)
    add("--seed", type=between(0, 2**32 - 1), default=0)
    parser.add_device()
    parser.add_flag("--overwrite", "replace earlier results in --out")
    parser.add_json()


def run(options: Namespace) -> None:
    import msgspec

    from cortexserve.cohort import read_files
    from cortexserve.connectomes.phenotype import describe_mismatches
    from models.connectome import analyse, load_connectome_model
    from models.connectome.analysis.tables import TABLES

    files, out, phenotype, overwrite = options.files, options.out, options.phenotype, options.overwrite
    outputs = [out / name for name in (*(f"{table}.tsv" for table in TABLES), SUMMARY, REPORT)]
    tables = [phenotype] if phenotype else []
    _check_outputs(outputs, [*files, *tables], overwrite)
    model = load_connectome_model(options.checkpoint, options.device) if options.checkpoint else None

    with progress_bar() as bar:
        task = bar.add_task("Reading")

        def progress(stage: str, done: int, total: int) -> None:
            if bar.disable and stage != bar.tasks[0].description:
                print(f"{stage}...", file=sys.stderr)
            # An unfinished step more keeps the bar from stopping its clock at the end of a stage.
            bar.update(task, description=stage, completed=done, total=total + (done == total))

        inputs = read_files(
            files,
            phenotype,
            **reading_options(options),
            atlas=model.atlas if model else None,
            exclude=outputs,
            progress=lambda done, total: progress("Reading", done, total),
        )
        results = analyse(inputs, model, offsets=options.offsets, seed=options.seed, progress=progress)
        progress("Writing", 0, 1)
        found = results.summary | {"report": str(out / REPORT)}
        text = msgspec.json.format(msgspec.json.encode(found)).decode()
        _check_outputs(outputs, [], overwrite)  # Another run may have finished meanwhile.
        _write(out, results, text)
    lines = _describe(found, describe_mismatches(inputs, MOST_LISTED))
    print(json.dumps(json.loads(text), indent=2) if options.json else "\n".join(map(_printable, lines)))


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
    from app.report.tsv import write_tsv

    texts = {REPORT: render_report(results), SUMMARY: f"{summary}\n"}
    with ExitStack() as stack:
        for name, text in texts.items():
            stack.enter_context(replacing(out / name)).write_text(text, "utf-8")
        for name, table in results.tables.items():
            write_tsv(stack.enter_context(replacing(out / f"{name}.tsv")), table)


def _describe(found: dict[str, Any], mismatches: list[str]) -> list[str]:
    lines = [f"{found['scans']:,} scans were read. {found['method']}"]
    for failure in found["unreadable"][:MOST_LISTED]:
        lines.append(f"Unreadable: {failure['file']}: {failure['reason']}")
    if len(found["unreadable"]) > MOST_LISTED:
        lines.append(f"problems.tsv lists all {len(found['unreadable']):,} unreadable files.")
    lines += mismatches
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


def _printable(line: str) -> str:
    """A name may hold a terminal's control codes."""
    return "".join(character if character.isprintable() else "?" for character in line)
