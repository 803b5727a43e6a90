"""Which bins of each recording a decoder may be fitted on, and which are left to score."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cortexserve.errors import InputError
from cortexserve.recording import Recording, match_names
from cortexserve.wire.decoding import CalibrationRequest, Window
from models.emg.calibration.files import Fit
from models.emg.decoder import Decoder, Layout
from models.emg.session import Session
from training.emg.data import in_layout
from training.emg.outputs import labels
from training.emg.provenance import fitted_bins, fitted_entry, longer_copy

TRAINING_DAYS, FINE_TUNED_DAYS, LATER_DAYS = GROUPS = "training days", "fine-tuned days", "later days"
# The `stage` of an entry in a checkpoint's list of recordings. Training itself leaves it out.
FINE_TUNING, OUTPUT_RANGE = "fine-tuning", "output range"
FEWEST_SCORED_BINS = 50

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Day:
    """A recording in the decoder's layout. Labels come from its first `calibration_bins`, and scores from
    bin `start` on. `entry` records the calibration bins as they were read, for a checkpoint."""

    recording: Recording
    group: str
    calibration_bins: int
    start: int
    entry: dict[str, Any]

    @property
    def scored(self) -> Recording:
        return self.recording[self.start :]

    @property
    def calibration(self) -> Recording:
        return self.recording[: self.calibration_bins]


def labelled(recording: Recording) -> np.ndarray:
    return np.isfinite(labels(recording)).any(axis=1)


def calibrate_on(decoder: Decoder, recordings: Sequence[Recording], with_emg: bool = True) -> Fit:
    """What a new session makes of these stretches of one day."""
    first = recordings[0]
    stretches = [stretch for recording in recordings for stretch in recording.stretches()]
    windows = [Window(r.spikes, r.emg, r.mask) if with_emg else Window(r.spikes) for r in stretches]
    unit_ids = None if first.unit_ids is None else list(first.unit_ids)
    return Session(decoder).propose(
        CalibrationRequest(windows, list(first.muscles), unit_ids, first.bin_size_s)
    )


def shared_days(
    recordings: Sequence[Recording],
    decoders: Sequence[tuple[Layout, Mapping[str, Any]]],
    calibration_s: float,
) -> tuple[list[list[Day]], dict[str, str]]:
    """Each decoder's days, given its layout and its `training`, and why each other recording is left out.

    All have the same bins and muscles to score, and none was fitted on those bins.
    """
    kept, skipped = [], {}
    recordings = _with_shared_muscles(recordings, [layout for layout, _ in decoders])
    for recording in recordings:
        if not recording.labelled:
            skipped[recording.name] = "it has no EMG of the muscles that are decoded"
            continue
        days = [_day(recording, layout, training, calibration_s) for layout, training in decoders]
        start = max(day.start for day in days)
        if start + FEWEST_SCORED_BINS > len(recording) and any(day.group != LATER_DAYS for day in days):
            skipped[recording.name] = "the checkpoint was fitted on it; train with --holdout to keep an end"
        elif whole := longer_copy(recording, recordings):
            skipped[recording.name] = f"it repeats the start of {whole.name}"
        elif labelled(recording[start:]).sum() < FEWEST_SCORED_BINS:
            skipped[recording.name] = (
                f"under {FEWEST_SCORED_BINS} bins with EMG follow its first {start}; "
                "try a lower --calibration-seconds"
            )
        else:
            kept.append([replace(day, start=start) for day in days])
    if not kept:
        reasons = " ".join(f"{name}: {reason}." for name, reason in skipped.items())
        raise InputError(f"Nothing is left to score. {reasons}", "nothing_to_score")
    return [list(days) for days in zip(*kept, strict=True)], skipped


def _day(recording: Recording, layout: Layout, training: Mapping[str, Any], calibration_s: float) -> Day:
    trained = fitted_bins(training, recording)
    tuned = fitted_bins(training, recording, FINE_TUNING)
    fitted = max(trained, tuned, fitted_bins(training, recording, OUTPUT_RANGE))
    # An outage does not use up the calibration's time.
    wanted = round(calibration_s / recording.bin_size_s)
    calibration_bins = int(np.searchsorted(np.append(0, recording.observed.cumsum()), wanted))
    return Day(
        in_layout(recording, layout),
        TRAINING_DAYS if trained else FINE_TUNED_DAYS if tuned else LATER_DAYS,
        calibration_bins,
        max(fitted, calibration_bins),
        fitted_entry(recording[: max(1, calibration_bins)]),
    )


def _with_shared_muscles(recordings: Sequence[Recording], layouts: Sequence[Layout]) -> list[Recording]:
    """The EMG of a muscle that any decoder lacks becomes missing."""
    kept = []
    unscored: dict[str, None] = {}
    for one in recordings:
        shared = np.all([match_names(layout.muscles, one.muscles) >= 0 for layout in layouts], axis=0)
        unscored |= {name: None for name, scored in zip(one.muscles, shared, strict=True) if not scored}
        kept.append(one if shared.all() else replace(one, emg=np.where(shared, one.emg, np.nan)))
    if unscored:
        logger.warning("A decoder lacks %s, so they are not scored.", ", ".join(unscored))
    return kept
