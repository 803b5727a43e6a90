"""One decoder's whole evaluation, from its days to its folder of results."""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from cortexserve.files import replacing
from models.emg.decoder import Decoder
from models.emg.decoders.loading import DecoderModel
from training.emg.provenance import training_is_listed
from training.emg.readme import decoder_readme
from training.evaluate import plots
from training.evaluate.days import Day
from training.evaluate.methods import Evaluation, not_applicable
from training.evaluate.report import summarise
from training.evaluate.setup import decoding_progress

UNKNOWN_TRAINING = (
    "The checkpoint does not say all that it was trained on, so any score may be in-sample. "
    "Name those recordings with `python -m training.import_checkpoint --trained-on`."
)


def score(
    decoder: Decoder,
    model: DecoderModel | None,
    days: Sequence[Day],
    options: argparse.Namespace,
    device: torch.device,
    out: Path,
) -> dict[str, Any]:
    """The report. Its plots, and any tuned checkpoints, are written to `out`."""
    reasons = {method: not_applicable(model, method) for method in options.methods}
    methods = [method for method, reason in reasons.items() if not reason]
    with decoding_progress() as (announce, on_bins):
        evaluation = Evaluation(
            decoder, model, days, methods, options.tuning_steps, device, announce, on_bins
        )
        outcomes = [evaluation.run(day) for day in days]
    report = {
        "model": decoder.name,
        "fingerprint": decoder.fingerprint,
        "device": decoder.description["device"],
        "muscles": list(days[0].recording.muscles),
        "bin_size_s": days[0].recording.bin_size_s,
        "calibration_seconds": options.calibration_seconds,
        "tuning_steps": options.tuning_steps,
        **summarise(outcomes),
        "not_applicable": {method: reason for method, reason in reasons.items() if reason},
        "warnings": [UNKNOWN_TRAINING] if model and not training_is_listed(model.training) else [],
    }
    out.mkdir(parents=True, exist_ok=True)
    for method, tuned in evaluation.tuned.items() if options.save_tuned else ():
        metrics = {
            f"R² on {name}": group["r2"][method]["mean"]
            for name, group in report["groups"].items()
            if method in group["r2"]
        }
        tuned.save(out / method, metrics, decoder_readme(tuned, metrics))
    plots.write_plots(out, outcomes, report)
    return report


def write_results(out: Path, report: Mapping[str, Any], tables: str) -> None:
    texts = {"results.json": json.dumps(report, indent=2, allow_nan=False), "results.md": tables}
    for name, text in texts.items():
        with replacing(out / name) as scratch:
            scratch.write_text(text, encoding="utf-8")
