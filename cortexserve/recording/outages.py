"""Time in which the units were not being recorded, which must not pass for silence."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from cortexserve.errors import InputError
from cortexserve.recording.arrays import Recording, listed, runs

# The array has stopped when this many spikes in a row fail to come.
MISSING_SPIKES = 50
# One busy unit may well pause, so none counts for more than this. 96 units then take a tenth of a second to
# show a stop, and three units over three seconds.
COUNTED_HZ = 5.0

logger = logging.getLogger(__name__)


def stopped(spikes: np.ndarray, bin_size_s: float) -> np.ndarray:
    """True for the bins (bins,) in which every unit is silent, and stays so for too long to be chance."""
    spans, found = runs(spikes.max(axis=1) == 0), np.zeros(len(spikes), bool)
    lengths = spans[:, 1] - spans[:, 0]
    if not len(spans):
        return found
    # The rates leave out the longest silence, or a day that is mostly an outage would seem merely quiet.
    rates = spikes.sum(axis=0) / max(1, len(spikes) - lengths.max())
    per_bin = np.minimum(rates, COUNTED_HZ * bin_size_s).sum()
    for first, end in spans[lengths * per_bin >= MISSING_SPIKES]:
        found[first:end] = True
    return found


def with_stops(recording: Recording, source: Path) -> Recording:
    """Add the array's stops to the outages that the file states, mask them, and report them all."""
    outage = ~recording.observed | stopped(recording.spikes, recording.bin_size_s)
    if not outage.any():
        return recording
    if outage.all():
        raise InputError("It says that its units were not being recorded at any time. Check its clock.")
    spans = runs(outage) * recording.bin_size_s
    logger.warning(
        "%s: the units were not being recorded for %g s (%.0f%%), which is masked: %s%s.",
        source,
        outage.sum() * recording.bin_size_s,
        100 * outage.mean(),
        ", ".join(f"{start:g} to {end:g} s" for start, end in spans[:3]),
        f" and {len(spans) - 3} more stretches" if len(spans) > 3 else "",
    )
    return replace(recording, outage=outage, mask=recording.mask & ~outage)


def without_units(spikes: np.ndarray, unobserved: Mapping[int, np.ndarray], source: Path) -> np.ndarray:
    """The bins that lack any unit, given the bins that each unit lacks.

    Units that were held only briefly must not cost over half of the day. They are cleared from `spikes`
    instead, so that a decoder ignores them as it does a dead channel.
    """
    outage, cleared = np.zeros(len(spikes), bool), []
    order = sorted(unobserved, key=lambda unit: unobserved[unit].sum())
    whole = len(order) < spikes.shape[1]
    longest = len(spikes) - (0 if whole else unobserved[order[0]].sum())
    for unit in order:
        if 2 * (~(outage | unobserved[unit])).sum() >= longest:
            outage |= unobserved[unit]
        else:
            cleared.append(unit)
    if cleared:
        spikes[:, cleared] = 0
        message = "%s: the units in rows %s were recorded for too little of the time, and are left out."
        logger.warning(message, source, listed(map(str, sorted(cleared))))
    return outage
