"""Our decoders, and the others' networks under our calibration and feedback."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.field.protocol import Contender
from cortexserve.recording import Recording
from models.emg import Session, load_decoder
from models.emg.decoder import Decoder
from training.evaluate.days import calibrate_on


class InSession:
    def __init__(self, decoder: Decoder, part: Recording, with_emg: bool = True) -> None:
        self.session = Session(decoder, calibrate_on(decoder, [part], with_emg), reuse=True)

    def decode(self, spikes: np.ndarray) -> np.ndarray:
        return self.session.step(spikes)

    def learn(self, emg: np.ndarray) -> None:
        self.session.feedback(emg, learn=True)


def in_sessions(decoder: Decoder, note: str = "") -> Contender:
    """Trained weights keep their own readout on their training days."""
    return Contender(
        lambda part: InSession(decoder, part, with_emg=decoder.uncalibrated is None),
        lambda part: InSession(decoder, part),
        note,
    )


def ours(source: str | Path) -> Callable[[Sequence[Recording], float], Contender]:
    return lambda parts, budget_s: in_sessions(load_decoder(source, "cpu"))
