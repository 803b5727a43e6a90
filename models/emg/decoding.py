"""Taking counts through a decoder. Nothing here changes a session."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from models.emg.decoder import Calibration, Decoder, Layout


class Step(NamedTuple):
    """The decoder's state after some bins, and their EMG, with what the readout made it from."""

    hidden: np.ndarray
    emg: np.ndarray
    features: np.ndarray
    prediction: np.ndarray


def decode_alone(decoder: Decoder, calibration: Calibration, hidden: np.ndarray, spikes: np.ndarray) -> Step:
    """Take one session through bins of uint8 counts."""
    after, features, prediction = decoder.advance(
        hidden[None], calibration.inputs(spikes)[None], calibration.layout
    )
    features, prediction = features[0], prediction[0]
    return Step(after[0], calibration.readout(features, prediction), features, prediction)


def decode_batch(
    decoder: Decoder,
    calibrations: Sequence[Calibration],
    hidden: Sequence[np.ndarray],
    spikes: Sequence[np.ndarray],
) -> list[Step]:
    """Take sessions of one layout through equally many bins of uint8 counts."""
    if len(spikes) == 1:
        return [decode_alone(decoder, calibrations[0], hidden[0], spikes[0])]
    inputs = np.array(list(map(Calibration.inputs, calibrations, spikes)))
    outputs = zip(*decoder.advance(np.array(hidden), inputs, calibrations[0].layout), strict=True)
    # A view of the state would keep the whole batch's memory alive in an idle session.
    return [
        Step(after.copy(), calibration.readout(*parts), *parts)
        for calibration, (after, *parts) in zip(calibrations, outputs, strict=True)
    ]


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
