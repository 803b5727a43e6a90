"""What every decoder is given, and how it is scored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from sklearn.metrics import r2_score

from cortexserve.recording import Recording

TRAINED_SHARE, CALIBRATION_S, CHOICE_S = 0.8, 60, 120


class Live(Protocol):
    def decode(self, spikes: np.ndarray) -> np.ndarray:
        """The next bins."""

    def learn(self, emg: np.ndarray) -> None:
        """The true EMG of the bins that were decoded last."""


@dataclass(frozen=True)
class Contender:
    """Each function takes all that may be fitted of one day."""

    on_training_day: Callable[[Recording], Live]
    on_later_day: Callable[[Recording], Live]
    note: str = ""


def trained_part(day: Recording) -> Recording:
    return day[: round(len(day) * TRAINED_SHARE)]


def bins(day: Recording, seconds: float) -> int:
    return round(seconds / day.bin_size_s)


def score(live: Live, rest: Recording, feedback: bool = False) -> float:
    """Each second is decoded before its EMG is handed over."""
    step, parts = bins(rest, 1 if feedback else 20), []
    for first in range(0, len(rest), step):
        parts.append(live.decode(rest.spikes[first : first + step]))
        if feedback:
            live.learn(rest.emg[first : first + step])
    return r2_score(rest.emg, np.concatenate(parts), multioutput="variance_weighted")


def training_day(contender: Contender, day: Recording) -> float:
    part = trained_part(day)
    return score(contender.on_training_day(part), day[len(part) :])


def later_day(start: Callable[[Recording], Live], day: Recording, feedback: bool) -> float:
    calibration = bins(day, CALIBRATION_S)
    return score(start(day[:calibration]), day[calibration:], feedback)


def best_setting(make: Callable[..., Live], settings: Sequence[dict], days: Sequence[Recording]) -> dict:
    """The one that does best when the training days' first minutes are treated as later days."""

    def mean(setting: dict[str, Any]) -> float:
        starts = [day[: bins(day, CALIBRATION_S + CHOICE_S)] for day in days]
        return np.mean([later_day(lambda part: make(part, **setting), day, False) for day in starts])

    return max(settings, key=mean)
