"""A calibration's bins: checked, put in the decoder's order, and cleared of what is plainly no signal."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from cortexserve.counts import as_counts
from cortexserve.errors import InputError
from cortexserve.recording.outages import stopped
from cortexserve.wire.decoding import CalibrationReport, CalibrationRequest, Window
from models.emg.calibration.matching import Rig
from models.emg.decoder import Calibration, Decoder, Layout, arrange
from models.emg.decoding import features_of
from models.emg.scaling import Scaling, UnitStatistics, measure_units

MAX_EMG = 1e12
# Live EMG never holds one value for this long. At its lowest it may, as a rig that cuts off noise makes it.
STUCK_S, STUCK_AT_REST_S = 1.0, 15.0
# A value this many times its muscle's usual range away is an artefact, which would swamp a fit of squares.
WILD = 50


@dataclass
class Bins:
    """`runs` are the windows' counts. Over all of them, `live` marks the bins with a signal to measure the
    units on, and `emg` is NaN wherever it must not be fitted; it is None if none was sent.

    `stuck` marks the muscles that lost most of their EMG by holding one value.
    """

    layout: Layout
    rig: Rig
    columns: np.ndarray | None
    runs: list[np.ndarray]
    live: np.ndarray
    emg: np.ndarray | None
    stuck: np.ndarray
    silent_units: list[int]
    _last: tuple[Any, ...] | None = None

    @cached_property
    def fitted(self) -> np.ndarray:
        return self.live if self.emg is None else np.isfinite(self.emg).any(axis=1)

    @cached_property
    def labels(self) -> np.ndarray:
        """The EMG of the fitted bins."""
        assert self.emg is not None
        return self.emg[self.fitted]

    @cached_property
    def spikes(self) -> np.ndarray:
        return np.concatenate(self.runs)

    @cached_property
    def statistics(self) -> UnitStatistics:
        return measure_units(self.spikes[self.live], self.layout.bin_size_s)

    def __len__(self) -> int:
        return int(self.fitted.sum())

    def through(self, decoder: Decoder, scaling: Scaling) -> tuple[np.ndarray, np.ndarray]:
        """The features and the decoder's own prediction for the fitted bins. The last are remembered."""
        if self._last is None or self._last[0] is not scaling:
            parts = [features_of(decoder, self.layout, scaling(run)) for run in self.runs]
            self._last = scaling, *map(np.concatenate, zip(*parts, strict=True))
        return self._last[1][self.fitted], self._last[2][self.fitted]

    def without(self, muscles: np.ndarray) -> "Bins":
        assert self.emg is not None
        return replace(self, emg=np.where(muscles, np.nan, self.emg)) if muscles.any() else self

    def wired(self, calibration: Calibration) -> Calibration:
        """The calibration, for the rig that sent these bins."""
        names = calibration.emg_names if self.emg is None or not self.rig.muscles else tuple(self.rig.muscles)
        return replace(calibration, width=self.rig.width, columns=self.columns, emg_names=names)

    def report(self) -> CalibrationReport:
        absent = () if self.columns is None else np.flatnonzero(self.columns < 0).tolist()
        ids = self.layout.unit_ids
        absent_units = [ids[unit] if ids else str(unit) for unit in absent]
        return CalibrationReport(len(self), self.layout.muscles, self.silent_units, absent_units=absent_units)


def read_bins(decoder: Decoder, request: CalibrationRequest, current: Calibration | None) -> Bins:
    """What the request leaves unsaid of its units and muscles is as it was in the `current` calibration."""
    windows = _checked(request.windows)
    emg_width = next((window.emg.shape[1] for window in windows if window.emg is not None), None)
    rig = Rig(windows[0].spikes.shape[1], emg_width, request.muscles, request.unit_ids, request.bin_size_s)
    if decoder.uncalibrated:
        layout = decoder.uncalibrated.layout
    elif emg_width:
        layout = rig.own_layout(current)
    elif current:
        layout = current.layout
    else:
        raise InputError(f"{decoder.name} has no weights, so its first calibration needs emg.", "emg_needed")
    known = current if current and current.layout == layout else None
    rig = rig.as_before(known) if known else rig
    try:
        return arrange_bins(windows, layout, rig, rig.unit_columns(layout, known))
    except InputError:
        # Told to replace, a decoder without weights takes a rig that fits no longer as a new one.
        if known and emg_width and not decoder.uncalibrated and (request.force or request.mode == "replace"):
            return read_bins(decoder, request, None)
        raise


def arrange_bins(windows: Sequence[Window], layout: Layout, rig: Rig, columns: np.ndarray | None) -> Bins:
    sent = np.concatenate([window.spikes for window in windows])
    runs = [arrange(window.spikes, columns) for window in windows]
    mask = np.concatenate([np.ones(len(w.spikes), bool) if w.mask is None else w.mask for w in windows]) > 0
    live, emg = _live(np.concatenate(runs), layout.bin_size_s), None
    stuck = np.zeros(len(layout.muscles), bool)
    if rig.emg_width:
        order = rig.muscle_columns(layout)
        parts = [np.full((len(w.spikes), rig.emg_width), np.nan) if w.emg is None else w.emg for w in windows]
        emg = np.where((mask & live)[:, None] & (order >= 0), np.concatenate(parts)[:, order], np.nan)
        held = np.transpose([_held(column, layout.bin_size_s) for column in emg.T])
        stuck = 2 * held.sum(axis=0) > np.isfinite(emg).sum(axis=0)
        emg[held | stuck | np.transpose([_wild(column) for column in emg.T])] = np.nan
    else:
        # With EMG the scaling takes every bin, as training does: a mask then marks bad labels, not bad
        # spikes.
        live &= mask
    return Bins(layout, rig, columns, runs, live, emg, stuck, np.flatnonzero(~sent.any(axis=0)).tolist())


def _live(spikes: np.ndarray, bin_size_s: float) -> np.ndarray:
    """All bins but those of an unplugged array, which would drag every unit's statistics down."""
    if not spikes.any():
        raise InputError("No unit fires in these bins: check the rig's connection.", "no_spikes")
    return ~stopped(spikes, bin_size_s)


def _held(column: np.ndarray, bin_size_s: float) -> np.ndarray:
    held, known = np.zeros(len(column), bool), np.isfinite(column)
    if len(values := column[known]):
        starts = np.flatnonzero(np.diff(values, prepend=np.nan) != 0)
        lengths = np.diff(starts, append=len(values))
        at_top = values[starts] == values.max()
        longest = np.where(at_top, STUCK_S, STUCK_AT_REST_S) / bin_size_s
        held[known] = np.repeat((lengths > longest) | (len(starts) == 1), lengths)
    return held


def _wild(column: np.ndarray) -> np.ndarray:
    if not np.isfinite(column).any():
        return np.zeros(len(column), bool)
    low, high = np.quantile(column[np.isfinite(column)], [0.02, 0.98])
    return (high > low) & (np.abs(column - (low + high) / 2) > WILD * (high - low))


def _checked(windows: Sequence[Window]) -> list[Window]:
    if not windows:
        raise InputError("A calibration needs at least one window.")
    windows = [replace(window, spikes=as_counts(window.spikes)) for window in windows]
    for number, window in enumerate(windows):
        bins = len(window.spikes)
        if window.mask is not None and window.mask.shape != (bins,):
            raise InputError(f"The mask of window {number} must hold one value for each of its {bins} bins.")
        if window.emg is None:
            continue
        if window.emg.ndim != 2 or len(window.emg) != bins or not window.emg.size:
            raise InputError(f"The emg of window {number} must hold one row for each of its {bins} bins.")
        if (np.abs(window.emg) > MAX_EMG).any():
            raise InputError(f"The emg of window {number} holds a value too large to be EMG (over 1e12).")
    emg_widths = {window.emg.shape[1] for window in windows if window.emg is not None}
    if len({window.spikes.shape[1] for window in windows}) > 1 or len(emg_widths) > 1:
        raise InputError("Every window must have the same number of units, and of muscles.", "wrong_width")
    return windows
