"""What decoding changes in a session."""

import copy
from dataclasses import dataclass, replace

import numpy as np

from models.emg.decoder import Calibration, Decoder, Readout
from models.emg.decoding import Step
from models.emg.drift import DriftMonitor
from models.emg.trail import Trail

# A changed readout takes over gradually in this time, so that the output does not jump.
FADE_S = 0.5


@dataclass(slots=True)
class State:
    """It holds no decoder, so it is small enough to send to another process.

    `fading` has the earlier readouts that still have a share in the output, each with its bins left.
    """

    calibration: Calibration
    hidden: np.ndarray
    monitor: DriftMonitor
    trail: Trail | None = None
    fading: tuple[tuple[Readout, int], ...] = ()

    @classmethod
    def fresh(
        cls, decoder: Decoder, calibration: Calibration, calibrated: bool, old: "State | None"
    ) -> "State":
        """It keeps the `old` one's last bins if they have the same columns, since their feedback may
        follow."""
        state = cls(calibration, decoder.start(calibration.layout), DriftMonitor(calibration, calibrated))
        columns = calibration.layout, calibration.width
        if old and (old.calibration.layout, old.calibration.width) == columns:
            state.trail = old.trail
        return state

    def copy(self) -> "State":
        return replace(self, monitor=copy.deepcopy(self.monitor), trail=copy.deepcopy(self.trail))

    def fade_to(self, calibration: Calibration) -> None:
        old, self.calibration = self.calibration, calibration
        if self.trail:
            self.fading = ((old.readout, self._fade_bins), *self.fading)
        if not np.array_equal(np.asarray(calibration.watched_rate), np.asarray(old.watched_rate)):
            self.monitor = DriftMonitor(calibration, calibrated=True)

    def take(self, start: int, counts: np.ndarray, step: Step) -> np.ndarray:
        """Move on past the bins from number `start`, and give their EMG."""
        emg = self._faded(step) if self.fading else step.emg
        self.hidden = step.hidden
        if (lost := self.monitor.observe(counts)) is not None:
            emg[lost] = self.calibration.resting
        if self.trail is None:
            self.trail = Trail(start, counts.shape[1], emg.shape[1], self.calibration.layout.bin_size_s)
        self.trail.add(start, counts, emg)
        return emg

    @property
    def _fade_bins(self) -> int:
        return max(1, round(FADE_S / self.calibration.layout.bin_size_s))

    def _faded(self, step: Step) -> np.ndarray:
        emg, bins = step.emg, len(step.emg)
        for readout, left in self.fading:
            shares = np.arange(left, max(left - bins, 0), -1)[:, None] / (self._fade_bins + 1)
            emg[:left] += shares * (readout(step.features[:left], step.prediction[:left]) - emg[:left])
        self.fading = tuple((readout, left - bins) for readout, left in self.fading if left > bins)
        return emg
