"""Recordings laid out for training: scaled day by day, with stretches set aside for validation."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from cortexserve.errors import InputError
from cortexserve.recording import Recording
from models.emg.calibration.matching import Rig
from models.emg.decoder import Layout, arrange
from models.emg.decoders.loading import EmgUnits
from models.emg.scaling import SCALINGS, measure_units
from training.emg.outputs import in_common_units, measure_outputs
from training.emg.provenance import fitted_entry, longer_copy

# Validation takes this share of each recording's training part, as stretches spread evenly through it.
VALIDATION_SHARE, VALIDATION_STRETCHES = 0.05, 4

logger = logging.getLogger(__name__)


def layout_of(recording: Recording) -> Layout:
    return Layout(recording.spikes.shape[1], recording.muscles, recording.bin_size_s, recording.unit_ids)


def unit_columns(recording: Recording, layout: Layout, owner: str = "the decoder") -> np.ndarray | None:
    """As `Rig.unit_columns`. A refusal names the recording, and the `owner` of the layout."""
    rig = Rig(recording.spikes.shape[1], None, None, recording.unit_ids, recording.bin_size_s)
    try:
        return rig.unit_columns(layout)
    except InputError as error:
        raise InputError(f"{recording.name} does not fit {owner}. {error}", error.code) from None


def in_layout(recording: Recording, layout: Layout) -> Recording:
    """The recording with the layout's units and muscles, in its order. Absent muscles are missing EMG."""
    spikes = arrange(recording.spikes, unit_columns(recording, layout))
    return replace(recording.with_muscles(layout.muscles), spikes=spikes, unit_ids=layout.unit_ids)


def training_parts(recordings: Sequence[Recording], holdout: float) -> list[Recording]:
    """The start of each recording that has EMG there, and does not repeat another."""
    if not 0 <= holdout < 1:
        raise InputError("--holdout is a share from 0 to under 1, such as 0.2.")
    parts = []
    for recording in recordings:
        part = recording[: max(1, round(len(recording) * (1 - holdout)))]
        if not part.labelled:
            logger.warning("%s has no EMG to train on, and is left out.", recording.name)
        elif whole := longer_copy(recording, recordings):
            logger.warning("%s repeats the start of %s, and is left out.", recording.name, whole.name)
        else:
            parts.append(part)
    if not parts:
        raise InputError("The recordings hold no unmasked EMG to train on.")
    return parts


def constant(array: np.ndarray) -> Tensor:
    """A buffer, which follows its module to a device but stays out of its weights."""
    return nn.Buffer(torch.from_numpy(array), persistent=False)


class EmgData(nn.Module):
    """All recordings end to end.

    `counts` and `inputs` are (bins, units); `emg` and `known` are (bins, muscles), with `emg` in the
    network's units and zero where it is masked or missing. `earlier` is as for `measure_outputs`.
    """

    def __init__(
        self, recordings: Sequence[Recording], scaling: str, earlier: EmgUnits | None = None
    ) -> None:
        super().__init__()
        self.layout = layout_of(recordings[0])
        bin_size_s = self.layout.bin_size_s
        counts = np.concatenate([recording.spikes for recording in recordings])
        emg = in_common_units(recordings)
        self._observed = np.concatenate([recording.observed for recording in recordings])
        self.emg_units = measure_outputs(emg, self.layout.muscles, scaling != "none", earlier)
        self.statistics = measure_units(counts[self._observed], bin_size_s)
        self.fitted_on = [fitted_entry(recording) for recording in recordings]
        inputs = [
            SCALINGS[scaling](measure_units(r.spikes[r.observed], bin_size_s))(r.spikes) * r.observed[:, None]
            for r in recordings
        ]
        self.counts, self.inputs = constant(counts), constant(np.concatenate(inputs))
        self.emg = constant(np.nan_to_num((emg - self.emg_units.mean) / self.emg_units.scale))
        self.known = constant(np.isfinite(emg))
        self._labelled = np.isfinite(emg).any(axis=1)
        self._position = np.concatenate([np.arange(len(recording)) for recording in recordings])
        lengths = [len(recording) for recording in recordings]
        phase = self._position / np.repeat(lengths, lengths) * VALIDATION_STRETCHES % 1
        self.validation = np.abs(phase - 0.5) < VALIDATION_SHARE / 2

    def window_ends(self, span: int) -> tuple[np.ndarray, np.ndarray]:
        """The labelled last bins of the training and of the validation windows of up to `span` bins.

        No window crosses from one recording into another or holds an outage, and no training window holds
        a validation bin.
        """

        def holds(marks: np.ndarray) -> np.ndarray:
            return np.convolve(marks, np.ones(span))[: len(marks)] > 0

        whole = self._labelled & (self._position >= span - 1) & ~holds(~self._observed)
        training = np.flatnonzero(whole & ~holds(self.validation))
        validation = np.flatnonzero(whole & self.validation)
        if not len(training) or len(validation) < 2:
            raise InputError(
                f"The recordings hold too few labelled bins to train on windows of {span} bins. "
                "Give longer recordings, or a shorter window with --config."
            )
        return training, validation
