"""Taking counts through a decoder. Nothing here changes a session."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cortexserve.errors import CheckpointError
from models.emg.decoder import Calibration, Decoder, Layout, together


class Step(NamedTuple):
    """The decoder's state after some bins, and their EMG, with what the readout made it from."""

    hidden: np.ndarray
    emg: np.ndarray
    features: np.ndarray
    prediction: np.ndarray


def decode_alone(decoder: Decoder, calibration: Calibration, hidden: np.ndarray, spikes: np.ndarray) -> Step:
    """Take one session through bins of uint8 counts."""
    scaling, readout = calibration.alone
    inputs = scaling(calibration.arrange(spikes))
    after, features, prediction = decoder.advance(hidden[None], inputs[None], calibration.layout)
    _check_finite(prediction)
    features, prediction = features[0], prediction[0]
    return Step(after[0], readout(features, prediction), features, prediction)


def decode_batch(
    decoder: Decoder,
    calibrations: Sequence[Calibration],
    hidden: Sequence[np.ndarray],
    spikes: Sequence[np.ndarray],
) -> list[Step]:
    """Take sessions of one layout through equally many bins of uint8 counts."""
    if len(calibrations) == 1:
        return [decode_alone(decoder, calibrations[0], hidden[0], spikes[0])]
    scaling, readout = together(calibrations)
    inputs = scaling(np.array(list(map(Calibration.arrange, calibrations, spikes))))
    for row, calibration in enumerate(calibrations):
        if (adapter := calibration.scaling.adapter) is not None:
            inputs[row] = inputs[row].dot(adapter)
    after, features, prediction = decoder.advance(np.array(hidden), inputs, calibrations[0].layout)
    _check_finite(prediction)
    # Copies, since a view would keep the whole batch's memory alive in an idle session.
    kept = map(np.ndarray.copy, after), map(np.ndarray.copy, readout(features, prediction))
    return list(map(Step._make, zip(*kept, features, prediction, strict=True)))


def _check_finite(prediction: np.ndarray) -> None:
    if not math.isfinite(np.vdot(prediction, prediction)):
        raise CheckpointError("The decoder's weights overflow on this input: train it again.", "not_finite")


def features_of(decoder: Decoder, layout: Layout, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The features and the decoder's own prediction for scaled inputs (bins, units), from a fresh state."""
    states = decoder.start(layout)[None]
    features, predictions = [], []
    for bins in slices(len(inputs), decoder.slice_bins):
        states, feature, prediction = decoder.advance(states, inputs[None, bins], layout)
        features.append(feature[0])
        predictions.append(prediction[0])
    return np.concatenate(features), np.concatenate(predictions)


def slices(bins: int, size: int) -> Iterator[slice]:
    return (slice(first, first + size) for first in range(0, bins, size))
