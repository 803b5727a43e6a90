"""Score and compare decoders on recordings, never on a bin that one was fitted on."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cortexserve.commandline import Parser, between
from cortexserve.errors import InputError

METHODS = (
    "recorded",
    "zero_shot",
    "spikes_only",
    "affine",
    "feedback",
    "ridge_probe",
    "head_tuning",
    "layernorm_tuning",
    "wiener",
    "bits_per_spike",
    "curve",
)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser("python -m training.evaluate", __doc__)
    add = parser.add_argument
    add(
        "--decoder",
        nargs="+",
        action="extend",
        default=[],
        metavar="[NAME=]SOURCE",
        help="linear, a checkpoint folder, or hf://owner/repo[@revision]; none scores what records decoded",
    )
    parser.add_paths("--data", "recordings, or folders of them", required=True)
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder for the results")
    add("--methods", nargs="+", choices=METHODS, default=METHODS, metavar="NAME", help=", ".join(METHODS))
    add("--calibration-seconds", type=between(1e-3, 1e6), default=60.0, help="the start to fit on (60)")
    add("--tuning-steps", type=between(1), default=200, help="optimiser steps of each fine-tuning (200)")
    parser.add_flag("--save-tuned", "write each fine-tuned checkpoint to DIR/METHOD")
    parser.add_device()
    options = parser.parse_args(arguments)
    options.methods = [method for method in METHODS if method in options.methods]
    if not options.decoder:
        options.methods, options.calibration_seconds = ["recorded"], 0.0
    return options


def named_sources(words: Sequence[str]) -> dict[str, str]:
    """A source without a name is called after its last part. A name is also that of a folder of results."""
    sources: dict[str, str] = {}
    for word in words:
        if named := re.fullmatch(r"(\w[\w.-]*)=(.+)", word):
            name, source = (word, word) if Path(word).exists() else named.groups()
        else:
            name, source = re.sub(r"[^\w.-]", "_", Path(word).resolve().name), word
        if name.casefold() in map(str.casefold, sources):
            raise InputError(f"Two decoders are called {name}: name each, as in --decoder new={source}.")
        sources[name] = source
    return sources


def main(arguments: Sequence[str] | None = None) -> dict[str, Any]:
    """Returns the report that it writes as results.json."""
    options = parse(arguments)
    sources = named_sources(options.decoder) or {"recorded": "linear"}
    from cortexserve.recording import read_recordings
    from models.devices import choose_device
    from training.emg.data import layout_of
    from training.evaluate.comparison import differences
    from training.evaluate.days import shared_days
    from training.evaluate.methods import TUNINGS, not_applicable
    from training.evaluate.report import comparison_markdown, markdown
    from training.evaluate.scoring import score, write_results
    from training.evaluate.setup import check_empty, load_with_model

    check_empty(options.out)
    device = choose_device(options.device)
    loaded = {name: load_with_model(source, device) for name, source in sources.items()}
    models = [model for _, model in loaded.values()]
    tunings = [method for method in TUNINGS if method in options.methods]
    if options.save_tuned and all(not_applicable(model, method) for model in models for method in tunings):
        raise InputError("--save-tuned needs a checkpoint, and a fine-tuning that it has among --methods.")
    bin_size_s = next((model.layout.bin_size_s for model in models if model), None)
    recordings = read_recordings(options.data, bin_size_s=bin_size_s)
    if not options.decoder and all(one.decoded is None for one in recordings):
        raise InputError("These are not records of sessions, so name what to score with --decoder.")
    fitted = [(model.layout, model.training) if model else (layout_of(recordings[0]), {}) for model in models]
    days, skipped = shared_days(recordings, fitted, options.calibration_seconds)

    reports: dict[str, dict[str, Any]] = {}
    for (name, (decoder, model)), own in zip(loaded.items(), days, strict=True):
        out = options.out / name if len(loaded) > 1 else options.out
        report = reports[name] = score(decoder, model, own, options, device, out) | {"skipped": skipped}
        report |= {"differences": differences({name: report})} | ({} if options.decoder else {"model": name})
        write_results(out, report, tables := markdown(report))
    if len(loaded) > 1:
        report = {"decoders": reports, "differences": differences(reports), "skipped": skipped}
        write_results(options.out, report, tables := comparison_markdown(report))
    print(f"{tables}\nWrote {options.out}.")
    scored = [day for one in reports.values() for day in one["recordings"].values()]
    if not any(day["r2"] or day["bits_per_spike"] is not None for day in scored):
        raise InputError("No method gave a score, for the reasons above.", "nothing_to_score")
    return report
