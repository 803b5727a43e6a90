"""A FALCON submission's bundle: one folder with the weights and a calibration for each day."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from cortexserve.errors import CheckpointError, InputError
from cortexserve.files import replacing_folder
from cortexserve.recording import Recording, read_recordings
from cortexserve.recording.arrays import same_bins
from cortexserve.recording.files import FALCON_SPLIT, find_recordings
from cortexserve.simulate.falcon import BIN_SIZE_S, HELD_IN_DATES, HELD_OUT_DATES
from models.emg.calibration.files import Fit, dump_calibration, load_calibration
from models.emg.decoder import Decoder
from models.emg.decoders.loading import DecoderModel, load_decoder
from training.emg.provenance import fitted_bins
from training.emg.readme import decoder_readme
from training.evaluate.days import calibrate_on
from training.evaluate.decoders import Remembering
from training.evaluate.setup import check_empty, decoding_progress, model_of

MANIFEST, WEIGHTS, CALIBRATIONS = "bundle.json", "decoder", "calibrations"
M1_UNITS, M1_MUSCLES = 64, 16
M1_DAYS = {"held-in": HELD_IN_DATES, "held-out": HELD_OUT_DATES}

logger = logging.getLogger(__name__)


def day_of(tag: str | Path) -> str:
    """The date in a file's name, as DANDI or the private split spells it, or a bare date."""
    dates = re.findall(r"(?<!\d)\d{8}(?!\d)", Path(tag).name)
    if not dates:
        raise InputError(f"The name {Path(tag).name!r} holds no date such as 20120924.", "unknown_day")
    return dates[-1]


def calibration_days(paths: Sequence[Path]) -> dict[str, list[Recording]]:
    """The calibration files by date. Minival, test and oracle files are never fitted on."""
    files = [
        file
        for file in find_recordings(paths)
        if (split := FALCON_SPLIT.search(file.name)) and split[2].lower() == "calib"
    ]
    if not files:
        raise InputError(
            "--data holds no file with held-in-calib or held-out-calib in its name. "
            "Give the folder 000941 from `dandi download`, or its prepared copy."
        )
    days: dict[str, list[Recording]] = {}
    for recording in read_recordings(files):
        units, muscles, bin_size_s = recording.spikes.shape[1], len(recording.muscles), recording.bin_size_s
        if (units, muscles) != (M1_UNITS, M1_MUSCLES) or not same_bins(bin_size_s, BIN_SIZE_S):
            raise InputError(
                f"FALCON M1 has {M1_UNITS} units, {M1_MUSCLES} muscles and bins of {BIN_SIZE_S} s, but "
                f"{recording.name} has {units}, {muscles} and {bin_size_s:g} s. Give the files as published."
            )
        days.setdefault(day_of(recording.name), []).append(recording)
    return dict(sorted(days.items()))


def write_bundle(
    source: str,
    paths: Sequence[Path],
    out: Path,
    device: torch.device,
    labels: str = "auto",
    seconds: float = 300.0,
) -> dict[str, Any]:
    """Calibrate each day and write the bundle, whole or not at all. Returns its manifest.

    `labels` says on which days the EMG is fitted, from the first `seconds` of each file: `all`, `none`, or
    `auto` for all but those that the checkpoint was trained to decode.
    """
    check_empty(out)
    decoder = load_decoder(source, device)
    model = model_of(decoder)
    if model and len(model.layout.muscles) != M1_MUSCLES:
        raise InputError(f"FALCON M1 needs {M1_MUSCLES} muscles: train the decoder on its calibration files.")
    days = calibration_days(paths)
    manifest: dict[str, Any] = {"decoder": WEIGHTS if model else source, "model": decoder.name, "days": {}}
    files = {}
    with decoding_progress() as (announce, on_bins):
        for day, recordings in days.items():
            announce(f"Calibrating {day}", None)
            with_emg = labels == "all" or (labels == "auto" and not _decodes_already(model, recordings))
            try:
                fit = _calibrate(Remembering(decoder, on_bins), day, recordings, with_emg, seconds)
            except InputError as error:
                raise InputError(f"Cannot calibrate {day}. {error}", error.code) from None
            files[f"{day}.safetensors"] = dump_calibration(decoder, fit)
            manifest["days"][day] = {"bins": fit.report.bins, "cross_validated_r2": fit.report.r2_after}
    if absent := [day for group in M1_DAYS.values() for day in group if day not in days]:
        logger.warning("No calibration file for %s: the test phase will stop at them.", ", ".join(absent))

    check_empty(out)  # It may have been filled meanwhile.
    with replacing_folder(out) as folder:
        (folder / CALIBRATIONS).mkdir()
        for name, data in files.items():
            (folder / CALIBRATIONS / name).write_bytes(data)
        if model:
            model.save(folder / WEIGHTS, {}, decoder_readme(model, {}))
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
    return manifest


def _decodes_already(model: DecoderModel | None, recordings: Sequence[Recording]) -> bool:
    """The card's recipe never learns to decode without EMG in the input, even on its training days."""
    if not model or model.training.get("recipe") != "decode":
        return False
    return any(fitted_bins(model.training, recording) for recording in recordings)


def _calibrate(
    decoder: Decoder, day: str, recordings: Sequence[Recording], with_emg: bool, seconds: float
) -> Fit:
    if with_emg:
        bins = max(1, round(seconds / BIN_SIZE_S))
        fit = calibrate_on(decoder, [recording[:bins] for recording in recordings])
        if fit.report.applied:
            return fit
        if not decoder.uncalibrated:
            raise InputError(fit.report.reason)
        logger.warning("%s is calibrated on spikes only. %s", day, fit.report.reason)
    return calibrate_on(decoder, recordings, with_emg=False)


def read_bundle(folder: Path, device: str) -> tuple[Decoder, dict[str, Fit]]:
    """The decoder, and its calibrations by date."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        stored = {
            day: (folder / CALIBRATIONS / f"{day_of(day)}.safetensors").read_bytes()
            for day in manifest["days"]
        }
        source = folder / WEIGHTS if manifest["decoder"] == WEIGHTS else "linear"
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(
            f"{folder} is not a whole bundle ({error}). Make one with python -m training.falcon bundle."
        ) from error
    decoder = load_decoder(source, device)
    return decoder, {day: load_calibration(decoder, data) for day, data in stored.items()}
