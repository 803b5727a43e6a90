"""Putting the units and muscles of several recordings in one order."""

import logging
from dataclasses import replace

from cortexserve.errors import InputError
from cortexserve.recording.arrays import Recording, listed, match_names, same_bins

logger = logging.getLogger(__name__)


def with_muscles(recording: Recording, muscles: tuple[str, ...]) -> Recording:
    columns = match_names(recording.muscles, muscles)
    if absent := [name for name, column in zip(muscles, columns, strict=True) if column < 0]:
        raise InputError(
            f"{recording.name} lacks the muscles {listed(absent)}; it has {listed(recording.muscles)}. "
            "Keep those that all recordings share with `python -m training.prepare --muscles`."
        )
    return replace(recording, emg=recording.emg.take(columns, axis=1), muscles=muscles)


def aligned(recordings: list[Recording]) -> list[Recording]:
    first = recordings[0]
    for other in recordings[1:]:
        if not same_bins(other.bin_size_s, first.bin_size_s):
            raise InputError(
                f"{other.name} has bins of {other.bin_size_s:g} s and {first.name} of "
                f"{first.bin_size_s:g} s. Use recordings with one bin size."
            )
        with_muscles(first[:0], other.muscles)  # a muscle that only a later recording has is refused too
    matched = [replace(with_muscles(one, first.muscles), bin_size_s=first.bin_size_s) for one in recordings]

    reference = next((one for one in matched if one.unit_ids), first)
    for other in matched:
        _check_units(other, reference)
    if reference.unit_ids is None:
        return matched
    every: dict[str, str] = {}
    for unit in (unit for one in matched for unit in one.unit_ids or ()):
        every.setdefault(unit.casefold(), unit)
    return [_with_units(one, one.unit_ids or reference.unit_ids, tuple(every.values())) for one in matched]


def _check_units(one: Recording, reference: Recording) -> None:
    units, expected = one.spikes.shape[1], reference.spikes.shape[1]
    # Ids that count up from 0 are NWB's default, and do not say which units a shorter table has lost.
    numbered = all(it.unit_ids == tuple(map(str, range(it.spikes.shape[1]))) for it in (one, reference))
    if one.unit_ids is None or reference.unit_ids is None or numbered:
        if units != expected:
            raise InputError(
                f"{one.name} has {units} units and {reference.name} {expected}, with no ids beyond their row "
                "numbers to match them by. Give both lasting unit ids, such as channel names."
            )
    elif 2 * (shared := (match_names(one.unit_ids, reference.unit_ids) >= 0).sum()) < max(units, expected):
        raise InputError(
            f"{one.name} ({units} units) and {reference.name} ({expected}) share only {shared} unit ids. "
            "Use recordings of one implant, with the same id for a channel on every day."
        )


def _with_units(recording: Recording, own: tuple[str, ...], every: tuple[str, ...]) -> Recording:
    columns = match_names(own, every)
    spikes = recording.spikes.take(columns, axis=1)
    if absent := [unit for unit, column in zip(every, columns, strict=True) if column < 0]:
        logger.warning("%s lacks the units %s, which count as silent.", recording.name, listed(absent))
        spikes[:, columns < 0] = 0
    return replace(recording, spikes=spikes, unit_ids=every)
