"""Lining up a rig's units and muscles with a decoder's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cortexserve.errors import InputError
from cortexserve.recording import match_names
from models.emg.decoder import Calibration, Layout

MAX_UNITS = 1024
MAX_MUSCLES = 128
BIN_SIZES_S = (0.001, 1.0)


@dataclass(frozen=True)
class Rig:
    """What a calibration says of its data. `emg_width` is None without EMG."""

    width: int
    emg_width: int | None
    muscles: Sequence[str] | None = None
    unit_ids: Sequence[str] | None = None
    bin_size_s: float | None = None

    def __post_init__(self) -> None:
        if self.width > MAX_UNITS or (self.emg_width or 0) > MAX_MUSCLES:
            raise InputError(
                f"At most {MAX_UNITS} units and {MAX_MUSCLES} muscles fit. Rows must be bins, not units."
            )
        if self.unit_ids is not None and len(self.unit_ids) != self.width:
            raise InputError(f"There are {len(self.unit_ids)} unit_ids for {self.width} columns of spikes.")
        if self.muscles is not None and self.emg_width not in (None, len(self.muscles)):
            raise InputError(f"There are {len(self.muscles)} muscles for {self.emg_width} columns of EMG.")

    def own_layout(self, current: Calibration | None = None) -> Layout:
        """The layout for a decoder that has none: the `current` one if this rig fits it, or else a new one.

        Muscles that it had keep their order, since a running stream's columns must not change places.
        """
        before = current and current.layout
        bin_size_s = self.bin_size_s if self.bin_size_s is not None or not before else before.bin_size_s
        if bin_size_s is None or not BIN_SIZES_S[0] <= bin_size_s <= BIN_SIZES_S[1]:
            raise InputError("This decoder needs bin_size_s, in seconds from 0.001 to 1, such as 0.02.")
        named = (self.as_before(current) if current else self).muscles
        muscles = tuple(named or [f"muscle_{column}" for column in range(self.emg_width or 0)])
        unit_ids = None if self.unit_ids is None else tuple(self.unit_ids)
        if not (current and before):
            return Layout(self.width, muscles, bin_size_s, unit_ids)
        if unit_ids is None or before.unit_ids is None:
            same_input = self.width == current.width
        else:
            same_input = bool((match_names(before.unit_ids, unit_ids) >= 0).all())
        same_input &= math.isclose(bin_size_s, before.bin_size_s, rel_tol=1e-3)
        known = match_names(before.muscles, muscles) >= 0
        if named is None and (same_input or len(muscles) == len(before.muscles)):
            muscles = before.muscles
        elif named and known.any():
            muscles = (*before.muscles, *(name for name, old in zip(muscles, known, strict=True) if not old))
        if same_input and muscles == before.muscles:
            return before
        return Layout(self.width, muscles, bin_size_s, unit_ids)

    def as_before(self, current: Calibration) -> "Rig":
        """With the names that the rig last gave to its EMG, if it gives none now."""
        same = self.muscles is None and current.emg_names and len(current.emg_names) == self.emg_width
        return replace(self, muscles=current.emg_names) if same else self

    def unit_columns(self, layout: Layout, current: Calibration | None = None) -> np.ndarray | None:
        """For each of the layout's units its column here, or -1; None if they are the same, in order.

        Without ids, a rig of the same width is wired as in the `current` calibration.
        """
        if self.bin_size_s is not None and not math.isclose(self.bin_size_s, layout.bin_size_s, rel_tol=1e-3):
            raise InputError(
                f"The decoder takes bins of {layout.bin_size_s:g} s: bin the data at that size.",
                "wrong_bin_size",
            )
        if self.unit_ids is not None:
            columns = match_names(self.unit_ids, layout.unit_ids or [str(n) for n in range(layout.units)])
            found = int((columns >= 0).sum())
            if layout.unit_ids and found * 2 < min(self.width, layout.units):
                raise InputError(
                    f"Only {found} of the unit_ids are the decoder's. Its config.json lists them.",
                    "unknown_units",
                )
            if layout.unit_ids or found == self.width:
                return None if self.width == found and np.array_equal(columns, range(found)) else columns
            # Names that are no column numbers at all say nothing about the order.
            if found:
                raise InputError(
                    f"The decoder's units have no ids, so unit_ids are its column numbers, from 0 to "
                    f"{layout.units - 1}. The id in column {min(set(range(self.width)) - set(columns))} is "
                    "not one. Count from 0, or leave unit_ids out if the units are in the decoder's order.",
                    "unknown_units",
                )
        if current and current.width == self.width:
            return current.columns
        if self.width != layout.units:
            raise InputError(
                f"The decoder takes {layout.units} units, but these bins hold {self.width}. "
                "Send them all, or name those that you send with unit_ids.",
                "wrong_width",
            )
        return None

    def muscle_columns(self, layout: Layout) -> np.ndarray:
        """For each of the layout's muscles its column here, or -1."""
        if self.muscles is None:
            if self.emg_width != len(layout.muscles):
                raise InputError(
                    f"The decoder has {len(layout.muscles)} muscles, but this EMG has {self.emg_width} "
                    "columns. Send them all, or name those that you send with muscles.",
                    "wrong_width",
                )
            return np.arange(len(layout.muscles))
        columns = match_names(self.muscles, layout.muscles)
        unknown = sorted(set(range(len(self.muscles))) - set(columns))
        if unknown:
            raise InputError(
                f"The muscle in column {unknown[0]} is none of the decoder's: {', '.join(layout.muscles)}.",
                "unknown_muscle",
            )
        return columns
