"""Outputs in the network's units, so that no day or column weighs more for its unit of measure."""

import logging
from collections.abc import Sequence
from statistics import median_low

import numpy as np

from cortexserve.errors import InputError
from cortexserve.recording import Recording
from models.emg.decoders.loading import EmgUnits
from models.emg.levels import levels

# Effort and electrodes change a day's level by less than this; another gain or unit of measure, by more.
OTHER_DAY_UNITS = 4.0
# A column this many times the median one, such as a force beside muscles, would drown them in the loss.
OTHER_COLUMN_UNITS = 10.0

logger = logging.getLogger(__name__)


def labels(recording: Recording) -> np.ndarray:
    """The EMG, with NaN outside the mask."""
    return np.where(recording.mask[:, None], recording.emg, np.nan)


def _moments(emg: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation, or 0 if it is missing."""
    known = np.ma.masked_invalid(emg.astype(float))
    return known.mean(axis=0).filled(0), known.std(axis=0).filled(0)


def in_common_units(recordings: Sequence[Recording]) -> np.ndarray:
    """All labels end to end. A day in other units gets each muscle's mean and spread on the usual days."""
    days = [labels(recording) for recording in recordings]
    moments = [_moments(day) for day in days]
    levels = [median_low(spread[spread > 0]) if spread.any() else 0.0 for _, spread in moments]
    if not any(levels):
        return np.concatenate(days, dtype=np.float32)
    usual_spread = moments[levels.index(median_low(filter(None, levels)))][1]
    ratios = []
    for _, spread in moments:
        shared = (spread > 0) & (usual_spread > 0)
        ratios.append(np.median(spread[shared] / usual_spread[shared]) if shared.any() else 1.0)
    usual = [1 / OTHER_DAY_UNITS <= ratio <= OTHER_DAY_UNITS for ratio in ratios]
    for number in np.flatnonzero(np.logical_not(usual)).tolist():
        logger.warning(
            "The outputs of %s are %.3g times as large as the other days', and are rescaled to match them.",
            recordings[number].name,
            ratios[number],
        )
        mean, spread = moments[number]
        new_mean, new_spread = _moments(np.concatenate([days[other] for other in np.flatnonzero(usual)]))
        shared = (spread > 0) & (new_spread > 0)
        gain = np.divide(new_spread, spread, np.full_like(spread, 1 / ratios[number]), where=shared)
        days[number] = (days[number] - mean) * gain + np.where(shared, new_mean, mean * gain)
    return np.concatenate(days, dtype=np.float32)


def measure_outputs(
    emg: np.ndarray, muscles: Sequence[str], standardise: bool, earlier: EmgUnits | None = None
) -> EmgUnits:
    """`earlier` are a checkpoint's units for the first muscles, and stand for those that have no EMG here."""
    present = np.isfinite(emg).any(axis=0)
    inherited = len(earlier.scale) if earlier else 0
    missing = [name for name, has in zip(muscles[inherited:], present[inherited:], strict=True) if not has]
    if missing or not present.any():
        raise InputError(f"The recordings hold no unmasked EMG for {', '.join(missing) or 'any muscle'}.")
    mean, spread = _moments(emg[:, present])
    if not spread.any():
        raise InputError("The EMG of the recordings does not vary, so there is nothing to learn.")
    # One scale for all muscles of like size, so that the loss weighs them by their variance, as R² does.
    apart = spread > OTHER_COLUMN_UNITS * median_low(spread[spread > 0])
    scale = np.where(apart, spread, np.sqrt(np.mean(spread[~apart] ** 2)))
    parts = np.zeros((4, len(muscles)), np.float32)
    if earlier:
        parts[:, :inherited] = earlier.scale, earlier.mean, earlier.low, earlier.high
    parts[:, present] = (
        scale if standardise else np.ones_like(scale),
        mean * standardise,
        *levels(emg[:, present])[1:],
    )
    return EmgUnits(*parts)
