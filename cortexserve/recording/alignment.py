"""Putting the units and muscles of several recordings in one order."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cortexserve.errors import InputError
from cortexserve.recording.arrays import Recording, listed, match_names, same_bins

logger = logging.getLogger(__name__)


def aligned(recordings: list[Recording], muscles: Sequence[str] = ()) -> list[Recording]:
    """Each with the units of all, and with `muscles` or else the muscles of all."""
    first = recordings[0]
    for other in recordings[1:]:
        if not same_bins(other.bin_size_s, first.bin_size_s):
            raise InputError(
                f"{other.name} has bins of {other.bin_size_s:g} s and {first.name} of "
                f"{first.bin_size_s:g} s. Use recordings with one bin size."
            )
    held = _union(one.muscles for one in recordings)
    if unknown := _absent(muscles, held):
        raise InputError(f"No recording has the muscles {listed(unknown)}. They have: {listed(held)}.")
    kept = tuple(muscles) or held
    for one in recordings:
        if one.muscles and (absent := _absent(kept, one.muscles)):
            logger.warning("%s lacks the muscles %s, and is used for its others.", one.name, listed(absent))
    matched = [replace(one.with_muscles(kept), bin_size_s=first.bin_size_s) for one in recordings]

    reference = next((one for one in matched if one.unit_ids), first)
    for other in matched:
        _check_units(other, reference)
    if reference.unit_ids is None:
        return matched
    every = _union(one.unit_ids or () for one in matched)
    return [_with_units(one, one.unit_ids or reference.unit_ids, every) for one in matched]


def _absent(wanted: Sequence[str], held: Sequence[str]) -> list[str]:
    return [name for name, column in zip(wanted, match_names(held, wanted), strict=True) if column < 0]


def _union(lists: Iterable[Sequence[str]]) -> tuple[str, ...]:
    every: dict[str, str] = {}
    for name in (name for names in lists for name in names):
        every.setdefault(name.casefold(), name)
    return tuple(every.values())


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
    if absent := _absent(every, own):
        logger.warning("%s lacks the units %s, which count as silent.", recording.name, listed(absent))
        spikes[:, columns < 0] = 0
    return replace(recording, spikes=spikes, unit_ids=every)
