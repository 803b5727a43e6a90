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
from models.emg.calibration.matching import Rig
from models.emg.decoder import Decoder, Layout, arrange
from models.emg.session import Session
from training.emg.provenance import fitted_bins, fitted_entry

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


def labels(recording: Recording) -> np.ndarray:
    """The EMG, with NaN outside the mask."""
    return np.where(recording.mask[:, None], recording.emg, np.nan)


def labelled(recording: Recording) -> np.ndarray:
    return np.isfinite(labels(recording)).any(axis=1)


def calibrate_on(decoder: Decoder, recordings: Sequence[Recording], with_emg: bool = True) -> Fit:
    """What a new session makes of these stretches of one day."""
    first = recordings[0]
    windows = [Window(r.spikes, r.emg, r.mask) if with_emg else Window(r.spikes) for r in recordings]
    unit_ids = None if first.unit_ids is None else list(first.unit_ids)
    return Session(decoder).propose(
        CalibrationRequest(windows, list(first.muscles), unit_ids, first.bin_size_s)
    )


def spikes_only(decoder: Decoder, day: Day) -> Fit:
    """The checkpoint's own readout, with the scaling of the part trained on or else of the calibration."""
    part = day.recording[: day.start] if day.group == TRAINING_DAYS else day.calibration
    return calibrate_on(decoder, [part], with_emg=False)


def in_layout(recording: Recording, layout: Layout) -> Recording:
    """The recording with the decoder's units and muscles, in its order. Absent muscles are missing EMG."""
    rig = Rig(recording.spikes.shape[1], None, None, recording.unit_ids, recording.bin_size_s)
    try:
        spikes = arrange(recording.spikes, rig.unit_columns(layout))
    except InputError as error:
        raise InputError(f"{recording.name} does not fit the decoder. {error}", error.code) from None
    columns = match_names(recording.muscles, layout.muscles)
    if (columns < 0).all():
        raise InputError(f"{recording.name} has none of the decoder's muscles: {', '.join(layout.muscles)}.")
    if extra := [name for column, name in enumerate(recording.muscles) if column not in columns]:
        logger.warning(
            "The decoder lacks %s of %s, so they are not scored.", ", ".join(extra), recording.name
        )
    emg = np.where(columns >= 0, recording.emg[:, columns], np.nan)
    return replace(recording, spikes=spikes, emg=emg, muscles=layout.muscles, unit_ids=layout.unit_ids)


def split_days(
    recordings: Sequence[Recording], layout: Layout, training: Mapping[str, Any], calibration_s: float
) -> tuple[list[Day], dict[str, str]]:
    """The days that can be scored, and why each other recording cannot."""
    days, skipped = [], {}
    for recording in recordings:
        trained = fitted_bins(training, recording)
        tuned = fitted_bins(training, recording, [FINE_TUNING])
        fitted = max(trained, tuned, fitted_bins(training, recording, [OUTPUT_RANGE]))
        calibration_bins = max(1, round(calibration_s / recording.bin_size_s))
        day = Day(
            in_layout(recording, layout),
            TRAINING_DAYS if trained else FINE_TUNED_DAYS if tuned else LATER_DAYS,
            calibration_bins,
            max(fitted, calibration_bins),
            fitted_entry(recording[:calibration_bins]),
        )
        if fitted + FEWEST_SCORED_BINS > len(recording) and fitted:
            skipped[recording.name] = "the checkpoint was fitted on it; train with --holdout to keep an end"
        elif whole := _longer_copy(recording, recordings):
            skipped[recording.name] = f"it repeats the start of {whole.name}"
        elif labelled(day.scored).sum() < FEWEST_SCORED_BINS:
            skipped[recording.name] = (
                f"under {FEWEST_SCORED_BINS} bins with EMG follow its first {day.start}; "
                "try a lower --calibration-seconds"
            )
        else:
            days.append(day)
    if not days:
        reasons = " ".join(f"{name}: {reason}." for name, reason in skipped.items())
        raise InputError(f"Nothing is left to score. {reasons}", "nothing_to_score")
    return days, skipped


def _longer_copy(recording: Recording, recordings: Sequence[Recording]) -> Recording | None:
    """The longest recording that begins with this one, or the first of several, unless that is itself."""
    # The last bin of a file that was cut from another also takes the spikes on its closing edge.
    opening = recording.spikes[:-1]
    alike = [other for other in recordings if np.array_equal(other.spikes[: len(opening)], opening)]
    longest = max(alike, key=len)
    return None if longest is recording else longest
