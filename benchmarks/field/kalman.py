"""The Kalman filter of Wu et al. (2003), whose state is the muscles, run by FilterPy at its steady state."""

from collections.abc import Sequence
from functools import partial
from itertools import product

import numpy as np
from filterpy.kalman import KalmanFilter

from benchmarks.field.protocol import Contender, best_setting, bins
from cortexserve.recording import Recording

REFIT_S, MEMORY_S = 10, 600
SETTLING_STEPS = 30


def _regression(inputs: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The matrix and the covariance of its errors. The small terms keep a silent channel invertible."""
    matrix = np.linalg.solve(inputs.T @ inputs + 1e-6 * np.eye(inputs.shape[1]), inputs.T @ outputs).T
    errors = outputs - inputs @ matrix.T
    return matrix, errors.T @ errors / len(errors) + 1e-4 * np.eye(outputs.shape[1])


class Kalman:
    """The spikes lead the EMG by `lag` bins, and `noise` scales the state's own, to trust the spikes more."""

    def __init__(self, part: Recording, lag: int, noise: float) -> None:
        self.lag, self.noise, self.part = lag, noise, part
        self.roots, self.emg = [np.sqrt(part.spikes, dtype=float)], [part.emg.astype(float)]
        self.filter = KalmanFilter(len(part.muscles), part.spikes.shape[1])
        self.waiting = self.roots[0][len(part) - lag :]
        self._fit(len(part))

    def _fit(self, latest: int) -> None:
        self.roots, self.emg = [np.concatenate(self.roots)[-latest:]], [np.concatenate(self.emg)[-latest:]]
        (roots,), (emg,), kalman = self.roots, self.emg, self.filter
        self.usual, self.rest, self.low, self.high = roots.mean(0), emg.mean(0), emg.min(0), emg.max(0)
        roots, emg = roots - self.usual, emg - self.rest
        kalman.F, kalman.Q = _regression(emg[:-1], emg[1:])
        kalman.Q *= self.noise
        kalman.H, kalman.R = _regression(emg[self.lag :], roots[: len(roots) - self.lag])
        state = kalman.x
        for _ in range(SETTLING_STEPS):
            kalman.predict()
            kalman.update(np.zeros(kalman.dim_z))
        kalman.x = state

    def decode(self, spikes: np.ndarray) -> np.ndarray:
        self.last = np.sqrt(spikes, dtype=float)
        queue, states = np.concatenate([self.waiting, self.last]), []
        self.waiting = queue[len(spikes) :]
        for row in queue[: len(spikes)] - self.usual:
            self.filter.predict_steadystate()
            self.filter.update_steadystate(row)
            states.append(self.filter.x[:, 0])
        return (states + self.rest).clip(self.low, self.high)

    def learn(self, emg: np.ndarray) -> None:
        self.roots.append(self.last)
        self.emg.append(emg)
        if len(self.emg) > REFIT_S:
            self._fit(bins(self.part, MEMORY_S))


def kalman(parts: Sequence[Recording], budget_s: float) -> Contender:
    settings = [{"lag": lag, "noise": noise} for lag, noise in product((0, 1, 2), (0.1, 0.3, 1.0))]
    best = best_setting(Kalman, settings, parts)
    return Contender(partial(Kalman, **best), partial(Kalman, **best), note=str(best))
