"""The whole evaluation, from the decoders and recordings to a folder of results."""

import json
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from cortexserve.errors import InputError
from cortexserve.files import replacing
from cortexserve.recording import read_recordings
from models.devices import choose_device
from models.emg.decoder import Decoder
from models.emg.decoders.loading import load_decoder
from training.emg.data import layout_of
from training.emg.provenance import training_is_listed
from training.emg.readme import decoder_readme
from training.evaluate import plots
from training.evaluate.comparison import differences
from training.evaluate.days import Day, shared_days
from training.evaluate.methods import TUNINGS, Evaluation, not_applicable
from training.evaluate.report import comparison_markdown, markdown, summarise
from training.evaluate.setup import check_empty, decoding_progress, model_of

UNKNOWN_TRAINING = (
    "The checkpoint does not say all that it was trained on, so any score may be in-sample. "
    "Name those recordings with `python -m training.import_checkpoint --trained-on`."
)


def evaluate(sources: Mapping[str, str], options: Namespace) -> dict[str, Any]:
    check_empty(options.out)
    device = choose_device(options.device)
    decoders = {name: load_decoder(source, device) for name, source in sources.items()}
    models = [model_of(decoder) for decoder in decoders.values()]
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
    for (name, decoder), own in zip(decoders.items(), days, strict=True):
        out = options.out / name if len(decoders) > 1 else options.out
        report = reports[name] = _score(decoder, own, options, device, out)
        report |= {"skipped": skipped, "differences": differences({name: report})}
        _write(out, report, tables := markdown(report))
    if len(decoders) > 1:
        report = {"decoders": reports, "differences": differences(reports), "skipped": skipped}
        _write(options.out, report, tables := comparison_markdown(report))
    print(f"{tables}\nWrote {options.out}.")
    scored = [day for one in reports.values() for day in one["recordings"].values()]
    if not any(day["r2"] or day["bits_per_spike"] is not None for day in scored):
        raise InputError("No method gave a score, for the reasons above.", "nothing_to_score")
    return report


def _score(
    decoder: Decoder, days: Sequence[Day], options: Namespace, device: torch.device, out: Path
) -> dict[str, Any]:
    """One decoder's report. Its plots, and any tuned checkpoints, are written to `out`."""
    model = model_of(decoder)
    reasons = {method: not_applicable(model, method) for method in options.methods}
    methods = [method for method, reason in reasons.items() if not reason]
    with decoding_progress() as (announce, on_bins):
        evaluation = Evaluation(decoder, days, methods, options.tuning_steps, device, announce, on_bins)
        outcomes = [evaluation.run(day) for day in days]
    report = {
        "model": decoder.name if options.decoder else "recorded",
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
    for method, tuned in evaluation.tuned.items() if options.save_tuned else ():
        metrics = {
            f"R² on {name}": group["r2"][method]["mean"]
            for name, group in report["groups"].items()
            if method in group["r2"]
        }
        tuned.model.save(out / method, metrics, decoder_readme(tuned.model, metrics))
    plots.write_plots(out, outcomes, report)
    return report


def _write(out: Path, report: Mapping[str, Any], tables: str) -> None:
    texts = {"results.json": json.dumps(report, indent=2, allow_nan=False), "results.md": tables}
    for name, text in texts.items():
        with replacing(out / name) as scratch:
            scratch.write_text(text, encoding="utf-8")
