"""Score a decoder on recordings, never on a bin that it was fitted on, and write tables, JSON and plots."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cortexserve.commandline import Parser, between
from cortexserve.errors import InputError
from cortexserve.files import replacing

METHODS = (
    "zero_shot",
    "spikes_only",
    "affine",
    "ridge_probe",
    "head_tuning",
    "layernorm_tuning",
    "wiener",
    "bits_per_spike",
    "curve",
)
UNKNOWN_TRAINING = (
    "The checkpoint does not say what it was trained on, so any score may be in-sample. "
    "Name those recordings with `python -m training.import_checkpoint --trained-on`."
)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser("python -m training.evaluate", __doc__)
    add = parser.add_argument
    add("--decoder", required=True, help="linear, a checkpoint folder, or hf://owner/repo[@revision]")
    parser.add_paths("--data", "recordings, or folders of them", required=True)
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder for the results")
    add("--methods", nargs="+", choices=METHODS, default=METHODS, metavar="NAME", help=", ".join(METHODS))
    add("--calibration-seconds", type=between(1e-3, 1e6), default=60.0, help="the start to fit on (60)")
    add("--tuning-steps", type=between(1), default=200, help="optimiser steps of each fine-tuning (200)")
    parser.add_flag("--save-tuned", "write each fine-tuned checkpoint to DIR/METHOD")
    parser.add_device()
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> dict[str, Any]:
    """Returns the report that it writes as results.json."""
    options = parse(arguments)
    from cortexserve.recording import read_recordings
    from models.devices import choose_device
    from training.emg.data import layout_of
    from training.emg.readme import decoder_readme
    from training.evaluate.days import split_days
    from training.evaluate.methods import TUNINGS, Evaluation, not_applicable
    from training.evaluate.plots import write_plots
    from training.evaluate.report import markdown, summarise
    from training.evaluate.setup import check_empty, decoding_progress, load_with_model

    check_empty(options.out)
    device = choose_device(options.device)
    decoder, model = load_with_model(options.decoder, device)
    reasons = {method: not_applicable(model, method) for method in METHODS if method in options.methods}
    methods = [method for method, reason in reasons.items() if not reason]
    if options.save_tuned and not set(methods) & set(TUNINGS):
        raise InputError("--save-tuned needs a checkpoint, and a fine-tuning that it has among --methods.")
    recordings = read_recordings(options.data, bin_size_s=model.layout.bin_size_s if model else None)
    layout, training = (model.layout, model.training) if model else (layout_of(recordings[0]), {})
    days, skipped = split_days(recordings, layout, training, options.calibration_seconds)
    options.out.mkdir(parents=True, exist_ok=True)

    with decoding_progress() as (announce, on_bins):
        evaluation = Evaluation(
            decoder, model, days, methods, options.tuning_steps, device, announce, on_bins
        )
        outcomes = [evaluation.run(day) for day in days]
    known = not model or any("stage" not in entry for entry in training.get("recordings", []))
    report = {
        "model": decoder.name,
        "fingerprint": decoder.fingerprint,
        "device": decoder.description["device"],
        "muscles": list(layout.muscles),
        "bin_size_s": layout.bin_size_s,
        "calibration_seconds": options.calibration_seconds,
        "tuning_steps": options.tuning_steps,
        **summarise(outcomes),
        "not_applicable": {method: reason for method, reason in reasons.items() if reason},
        "skipped": skipped,
        "warnings": [] if known else [UNKNOWN_TRAINING],
    }
    texts = {"results.json": json.dumps(report, indent=2, allow_nan=False), "results.md": markdown(report)}
    for name, text in texts.items():
        with replacing(options.out / name) as scratch:
            scratch.write_text(text, encoding="utf-8")
    for method, tuned in evaluation.tuned.items() if options.save_tuned else ():
        metrics = {
            f"R² on {name}": group["r2"][method]["mean"]
            for name, group in report["groups"].items()
            if method in group["r2"]
        }
        tuned.save(options.out / method, metrics, decoder_readme(tuned, metrics))
    write_plots(options.out, outcomes, report)
    print(f"{texts['results.md']}\nWrote {options.out}.")
    if methods and not any(one.estimates or one.curve or one.bits_per_spike for one in outcomes):
        raise InputError("No method gave a score, for the reasons above.", "nothing_to_score")
    return report
