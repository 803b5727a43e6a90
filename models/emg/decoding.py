"""From spike counts to EMG, on plain state. The service, the evaluator and FALCON all decode here."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from cortexserve.errors import CheckpointError, InputError
from models.emg.decoder import Calibration, Decoder, Layout


def check_width(calibration: Calibration, spikes: np.ndarray) -> None:
    if spikes.shape[1] != calibration.width:
        raise InputError(
            f"Each bin must hold {calibration.width} counts, one per unit, but these hold {spikes.shape[1]}.",
            "wrong_width",
        )


def decode_batch(
    decoder: Decoder,
    calibrations: Sequence[Calibration],
    states: Sequence[np.ndarray],
    spikes: Sequence[np.ndarray],
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Take sessions of one layout through equally many bins. Returns each one's new state and EMG."""
    inputs = [each.scaling(each.arrange(counts)) for each, counts in zip(calibrations, spikes, strict=True)]
    after, features, prediction = decoder.advance(np.array(states), np.array(inputs), calibrations[0].layout)
    if not math.isfinite(np.vdot(prediction, prediction)):
        raise CheckpointError("The decoder's weights overflow on this input: train it again.", "not_finite")
    # A copy, since a view would keep the whole batch's memory alive in an idle session.
    return [
        (after[row].copy(), calibration.readout(features[row], prediction[row]))
        for row, calibration in enumerate(calibrations)
    ]


def decode(
    decoder: Decoder, calibration: Calibration, spikes: np.ndarray, state: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Take one session through uint8 counts (bins, width) of any length. Returns its new state and EMG."""
    check_width(calibration, spikes)
    state = decoder.start(calibration.layout) if state is None else state
    emg = np.empty((len(spikes), len(calibration.layout.muscles)), np.float32)
    for bins in _slices(decoder, len(spikes)):
        [(state, emg[bins])] = decode_batch(decoder, [calibration], [state], [spikes[bins]])
    return state, emg


def features_of(decoder: Decoder, layout: Layout, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The features and the decoder's own prediction for scaled inputs (bins, units), from a fresh state."""
    states = decoder.start(layout)[None]
    features, predictions = [], []
    for bins in _slices(decoder, len(inputs)):
        states, feature, prediction = decoder.advance(states, inputs[None, bins], layout)
        features.append(feature[0])
        predictions.append(prediction[0])
    return np.concatenate(features), np.concatenate(predictions)


def _slices(decoder: Decoder, bins: int) -> Iterator[slice]:
    return (slice(first, first + decoder.slice_bins) for first in range(0, bins, decoder.slice_bins))
