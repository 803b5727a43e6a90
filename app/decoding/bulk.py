"""The decoders' long jobs. They run in worker processes, on copies of the decoders and of a session."""

import pickle
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from app.decoding.served import decoded
from app.workers import Workers
from cortexserve.errors import ConflictError
from cortexserve.wire.decoding import CalibrationRequest, Decoded, HistoryEntry
from models.emg.calibration.files import Fit, load_calibration
from models.emg.calibration.learning import Lesson, learn
from models.emg.decoder import Decoder
from models.emg.session import Session
from models.emg.state import State

# A second one, so that a short calibration does not wait for a long replay.
PROCESSES = 2

Decoders = Callable[[str], Decoder]
Result = TypeVar("Result")


def start_workers(decoders: Mapping[str, Decoder], admit: Callable[[], None]) -> Workers:
    """They get the weights that are being served, whatever has since become of the checkpoints."""
    pickled = {name: pickle.dumps(decoder) for name, decoder in decoders.items()}
    return Workers("calibration and replay", partial(_load, pickled), PROCESSES, admit)


def _load(pickled: Mapping[str, bytes]) -> Decoders:
    return cache(lambda name: pickle.loads(pickled[name]))


def call(decoders: Decoders, function: Callable[..., Result], *arguments: Any) -> Result:
    """A job that needs no decoder."""
    return function(*arguments)


def propose(
    parse: Callable[[Decoder], CalibrationRequest],
    recorded: bool,
    decoders: Decoders,
    decoder: str,
    previous: Fit | None,
) -> tuple[Fit, CalibrationRequest | None]:
    """The fit, and its bins if they are to be recorded."""
    request = parse(decoders(decoder))
    fit = Session(decoders(decoder), previous).propose(request)
    return fit, request if recorded and fit.report.applied else None


def learn_lesson(decoders: Decoders, decoder: str, current: Fit, lesson: Lesson) -> Fit:
    return learn(decoders(decoder), current, lesson)


def read_history(decoders: Decoders, decoder: str, contents: list[bytes]) -> list[HistoryEntry]:
    return [load_calibration(decoders(decoder), content).on(decoder).entry() for content in contents]


def read_calibration(
    content: bytes, candidates: list[str], decoders: Decoders, decoder: str, previous: Fit | None
) -> Fit:
    """An exported calibration for `decoder`, or else for the first of `candidates` that has its weights."""
    for name in [decoder, *candidates]:
        try:
            return load_calibration(decoders(name), content).on(name)
        except ConflictError as error:
            refusal = error
    raise refusal


def replay(
    decoders: Decoders,
    name: str,
    decoder: str,
    fit: Fit | None,
    state: State,
    spikes: np.ndarray,
    start: int,
    missed: int,
    write: Callable[[Decoded], Result],
    recorded: bool,
) -> tuple[State, Result, np.ndarray | None]:
    """The new state, the written answer, and the EMG if it is to be recorded."""
    session = Session(decoders(decoder), fit, reuse=True, uncalibrated=True)
    session.state, session.next = state, start
    emg = session.decode(spikes)
    return session.state, write(decoded(name, session, start, emg, missed)), emg if recorded else None
