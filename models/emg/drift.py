"""Watching a session's input for dead, noisy and shifted units.

It works on whole seconds, counted from the first bin, so its findings do not depend on how the bins were
cut into requests, and a single bin costs one copy.
"""

from dataclasses import replace

import numpy as np

from cortexserve.wire.decoding import Drift
from models.emg import kernels
from models.emg.decoder import Calibration, arrange
from models.emg.scaling import burst_threshold
from models.emg.silence import Silence

# Rates are compared over a window of nine blocks of five seconds.
BLOCK_S, WINDOW_BLOCKS = 5, 9
# A unit starts to count as moved at this |log ratio| of rates (35%), and counts in full at twice it (82%).
MOVED = 0.3
# Firing wanders over minutes without harm to decoding, so a small change counts only if it is sudden:
# it is measured against a baseline that follows the rates with this time constant.
BASELINE_S = 180
SUDDEN_SHARE, GRADUAL_SHARE = 0.14, 0.4
# The array has dropped out after this many seconds below this share of its usual spikes.
DROPOUT_S, DROPOUT_SHARE = 2, 0.05
# An array-wide burst is ignored for this many seconds.
BURST_S = 10
# A unit is silent once it has missed this many spikes, and noisy after two blocks at 3 × (its rate + 5 Hz).
MISSED_SPIKES, NOISY_FACTOR, NOISY_HZ = 100, 3, 5
# Spikes per second added to both sides of a ratio, so that rare spikes do not sway it.
RATE_FLOOR = 0.3

FALLEN = "The feedback shows that the decoder has become much less accurate: recalibrate."


class DriftMonitor:
    """Compares the firing with a calibration's. A checkpoint's pooled rates are no day's own, so an
    uncalibrated session is watched for a dropout alone."""

    def __init__(self, calibration: Calibration, calibrated: bool) -> None:
        statistics, bin_size_s = calibration.statistics, calibration.layout.bin_size_s
        if calibration.watched_rate is not None:
            statistics = replace(statistics, rate=calibration.watched_rate)
        self._wiring, self._calibrated = calibration.columns, calibrated
        self._silence, self._fallen = Silence.at(statistics.rate, bin_size_s), False
        self._second, self._second_bins = bytearray(), max(1, round(1 / bin_size_s))
        self._usual = statistics.rate * self._second_bins
        self._usual_total = float(self._usual.sum())
        self._burst = burst_threshold(float(statistics.rate.sum()))
        noise = (statistics.second_variance + self._usual + 0.5) / (self._usual + RATE_FLOOR) ** 2
        self._weights = 1 / (noise + 0.1)
        self._weights /= self._weights.sum()
        self._baseline = self._usual.copy()
        self._blocks = np.tile(self._usual, (WINDOW_BLOCKS, 1))
        self._block = np.zeros_like(self._usual)
        self._silent_s = np.zeros_like(self._usual)
        self._seconds = self._dropout_s = self._burst_s = 0
        self._moved = self._found = self.drift = Drift(shift=0.0 if calibrated else None)

    def observe(self, spikes: np.ndarray) -> np.ndarray | None:
        """Take in counts (bins, width), and give the bins in which the signal is lost, or None for none.

        `drift` is then up to date.
        """
        self._second += spikes.tobytes()
        while len(self._second) >= (size := self._second_bins * spikes.shape[1]):
            second = np.frombuffer(self._second[:size], np.uint8).reshape(self._second_bins, -1)
            del self._second[:size]
            self._end_second(arrange(second, self._wiring))
        lost = self._silence.observe(arrange(spikes, self._wiring))
        if self._silence.lost != self.drift.signal_lost:
            self._tell(self._found)
        return lost

    def hear(self, fallen: bool) -> None:
        """Whether the score on feedback has fallen, which the spikes need not show."""
        if fallen != self._fallen:
            self._fallen = fallen
            self._tell(self._found)

    def _tell(self, found: Drift) -> None:
        self._found = self.drift = found
        if self._fallen and not found.recalibrate:
            self.drift = replace(found, recalibrate=True, reason=FALLEN)
        if self._silence.lost:
            self.drift = replace(self.drift, signal_lost=True)

    def _end_second(self, spikes: np.ndarray) -> None:
        rates = np.zeros(spikes.shape[1], np.float32)
        calm_bins, total = kernels.sum_calm(spikes, self._burst, rates)
        dropped = total < DROPOUT_SHARE * self._usual_total
        self._dropout_s = self._dropout_s + 1 if dropped else 0
        if self._dropout_s >= DROPOUT_S:
            silent = self._columns(~spikes.any(axis=0) & (self._usual > 0))
            reason = "Nearly all units are silent: check the connection, then recalibrate."
            self._tell(Drift(True, reason, self._moved.shift, silent))
            return
        if self._calibrated and not dropped:
            # A passing burst is left out, but one that lasts is a fault that must show.
            self._burst_s = self._burst_s + 1 if 2 * calm_bins < len(spikes) else 0
            if 0 < self._burst_s <= BURST_S:
                return
            rates = spikes.sum(axis=0) if self._burst_s else rates * (len(spikes) / calm_bins)
            self._silent_s = np.where(rates, 0, self._silent_s + 1)
            self._block += rates
            self._seconds += 1
            if self._seconds % BLOCK_S == 0:
                self._end_block()
        self._tell(self._moved)

    def _end_block(self) -> None:
        oldest = self._seconds // BLOCK_S % WINDOW_BLOCKS
        # While a sudden change stands, the baseline must not learn it, or the advice would fade by itself.
        if not self._moved.recalibrate:
            self._baseline += (self._blocks[oldest] - self._baseline) * (BLOCK_S / BASELINE_S)
        self._blocks[oldest], self._block = self._block / BLOCK_S, np.zeros_like(self._block)
        rates = self._blocks.sum(axis=0) / WINDOW_BLOCKS
        lately = np.minimum(self._blocks[oldest], self._blocks[oldest - 1])
        change = np.abs(np.log((rates + RATE_FLOOR) / (np.array([self._usual, self._baseline]) + RATE_FLOOR)))
        shift, from_baseline = (change / MOVED - 1).clip(0, 1).dot(self._weights).tolist()
        moved = min(shift, from_baseline) > SUDDEN_SHARE or shift > GRADUAL_SHARE
        self._moved = Drift(
            recalibrate=moved,
            reason="Many units fire at other rates than in the calibration: recalibrate." if moved else None,
            shift=round(shift, 3),
            silent_units=self._columns(self._silent_s * self._usual > MISSED_SPIKES),
            noisy_units=self._columns(lately > NOISY_FACTOR * (self._usual + NOISY_HZ)),
        )

    def _columns(self, chosen: np.ndarray) -> tuple[int, ...]:
        columns = chosen.nonzero()[0] if self._wiring is None else self._wiring[chosen]
        return tuple(sorted(columns.tolist()))
