"""QC, prediction, effects and subtypes of a cohort, as TSV tables and an HTML report. Research only."""

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from cortexserve.commandline import Parser, between, check_outputs, progress_bar
from cortexserve.connectomes.options import add_reading_options, reading_options

MOST_LISTED = 20


def add_options(parser: Parser) -> None:
    add = parser.add_argument
    parser.add_paths("files", "connectome files, folders of them, or a cohort .npz")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for the tables and the report")
    add("--phenotype", type=Path, metavar="TABLE", help="a table of ids with diagnosis, site, age and sex")
    parser.add_study()
    add(
        "--checkpoint",
        "--connectome",
        help="a checkpoint folder, hf://owner/repo or networks; by default tangent is fitted on the files",
    )
    add(
        "--offsets",
        choices=("all", "controls", "none"),
        help="whom site offsets are estimated from: all by default, and none with a checkpoint",
    )
    add_reading_options(add)
    add("--permutations", type=int, default=1000, metavar="N", help="shuffles behind each p: 1,000")
    add("--seed", type=between(0, 2**32 - 1), default=0, help="draws the folds and the shuffles")
    parser.add_device()
    parser.add_flag("--overwrite", "replace earlier results in --out")
    parser.add_json()


def run(options: Namespace) -> None:
    from app.report.outputs import EXCLUDE, MODEL, NAMES, REPORT, replace_outputs
    from cortexserve.cohort import read_files
    from models.connectome import analyse, load_connectome_model
    from models.connectome.analysis.selection import read_exclusions

    files, out, phenotype, overwrite = options.files, options.out, options.phenotype, options.overwrite
    outputs = [out / name for name in NAMES]
    if options.checkpoint and Path(options.checkpoint).resolve() == (out / MODEL).resolve():
        outputs = [path for path in outputs if path.parent != out / MODEL]
    tables = [path for path in (phenotype, options.exclude) if path]
    # The new exclusion list holds all that the old one left out, so it may take its place.
    kept = [path for path in tables if path is phenotype or path.resolve() != (out / EXCLUDE).resolve()]
    check_outputs(outputs, [*files, *kept], overwrite)
    listed = read_exclusions(options.exclude) if options.exclude else None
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
            exclude=[*outputs, *filter(None, [options.exclude])],
            progress=lambda done, total: progress("Reading", done, total),
        )
        asked = ("target", "groups", "covariates", "max_fd", "permutations", "offsets", "seed")
        settings = {name: getattr(options, name) for name in asked}
        results = analyse(inputs, model, exclude=listed, progress=progress, **settings)
        progress("Writing", 0, 1)
        check_outputs(outputs, [], overwrite)  # Another run may have finished meanwhile.
        summary = results.summary
        summary["report"] = str(out / REPORT)
        replace_outputs(out, outputs, results)
    print(json.dumps(summary, indent=2) if options.json else "\n".join(map(_printable, _describe(summary))))


def _describe(found: dict[str, Any]) -> list[str]:
    lines = [found["shared_fault"]] if found["shared_fault"] else []
    lines.append(f"{found['scans']:,} scans of {found['subjects']:,} people were read. {found['method']}")
    for failure in found["unreadable"][:MOST_LISTED]:
        lines.append(f"Unreadable: {failure['file']}: {failure['reason']}")
    if len(found["unreadable"]) > MOST_LISTED:
        lines.append(f"problems.tsv lists all {len(found['unreadable']):,} unreadable files.")
    lines += found["input"]
    if found["flow"][-1]["scans"] < found["flow"][0]["scans"]:
        steps = (f"{s['step']} {-s['left_out'] or s['scans']:,}" for s in found["flow"])
        lines.append(f"Scans: {'; '.join(steps)}.")
    if found["site_findings"]:
        lines.append(f"Findings for whole sites: {len(found['site_findings']):,}")
    for part in ([*found["findings"], *found["notes"]], found["advice"]):
        lines += ["", *part] if part else []
    return [*lines, "", f"Report: {found['report']}", found["notice"]]


def _printable(line: str) -> str:
    """A name may hold a terminal's control codes."""
    return "".join(character if character.isprintable() else "?" for character in line)
