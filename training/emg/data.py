"""Recordings laid out for training: scaled day by day, with stretches set aside for validation."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from cortexserve.errors import InputError
from cortexserve.recording import Recording
from models.emg.decoder import Layout, output_range
from models.emg.decoders.loading import EmgUnits
from models.emg.scaling import SCALINGS, measure_units
from training.emg.provenance import fitted_entry

# Validation takes this share of each recording's training part, as stretches spread evenly through it.
VALIDATION_SHARE, VALIDATION_STRETCHES = 0.05, 4


def layout_of(recording: Recording) -> Layout:
    return Layout(recording.spikes.shape[1], recording.muscles, recording.bin_size_s, recording.unit_ids)


def training_parts(recordings: Sequence[Recording], holdout: float) -> list[Recording]:
    if not 0 <= holdout < 1:
        raise InputError("--holdout is a share from 0 to under 1, such as 0.2.")
    return [recording[: max(1, round(len(recording) * (1 - holdout)))] for recording in recordings]


class EmgData(nn.Module):
    """All recordings end to end, as buffers that follow the objective to its device.

    `counts` and `inputs` are (bins, units); `emg` and `known` are (bins, muscles), with `emg` in the
    network's units and zero where it is masked or missing.
    """

    counts: Tensor
    inputs: Tensor
    emg: Tensor
    known: Tensor

    def __init__(self, recordings: Sequence[Recording], scaling: str) -> None:
        super().__init__()
        self.layout = layout_of(recordings[0])
        bin_size_s = self.layout.bin_size_s
        counts = np.concatenate([recording.spikes for recording in recordings])
        emg = np.concatenate([np.where(r.mask[:, None], r.emg, np.nan) for r in recordings], dtype=np.float32)
        self.statistics = measure_units(counts, bin_size_s)
        self.emg_units = _emg_units(emg, self.layout, standardise=scaling != "none")
        self.fitted_on = [fitted_entry(recording) for recording in recordings]
        inputs = [SCALINGS[scaling](measure_units(r.spikes, bin_size_s))(r.spikes) for r in recordings]
        arrays = {
            "counts": counts,
            "inputs": np.concatenate(inputs),
            "emg": np.nan_to_num((emg - self.emg_units.mean) / self.emg_units.scale),
            "known": np.isfinite(emg),
        }
        for name, array in arrays.items():
            self.register_buffer(name, torch.from_numpy(array), persistent=False)
        self._labelled = np.isfinite(emg).any(axis=1)
        self._position = np.concatenate([np.arange(len(recording)) for recording in recordings])
        lengths = [len(recording) for recording in recordings]
        phase = self._position / np.repeat(lengths, lengths) * VALIDATION_STRETCHES % 1
        self._validation = np.abs(phase - 0.5) < VALIDATION_SHARE / 2

    def window_ends(self, span: int) -> tuple[np.ndarray, np.ndarray]:
        """The labelled last bins of the training and of the validation windows of up to `span` bins.

        No window crosses from one recording into another, and no training window holds a validation bin.
        """
        whole = self._labelled & (self._position >= span - 1)
        touched = np.convolve(self._validation, np.ones(span))[: len(whole)] > 0
        training, validation = np.flatnonzero(whole & ~touched), np.flatnonzero(whole & self._validation)
        if not len(training) or len(validation) < 2:
            raise InputError(
                f"The recordings hold too few labelled bins to train on windows of {span} bins. "
                "Give longer recordings, or a shorter window with --config."
            )
        return training, validation


def _emg_units(emg: np.ndarray, layout: Layout, standardise: bool) -> EmgUnits:
    missing = [name for name, column in zip(layout.muscles, emg.T, strict=True) if np.isnan(column).all()]
    if missing or not layout.muscles:
        raise InputError(f"The recordings hold no unmasked EMG for {', '.join(missing) or 'any muscle'}.")
    # One scale for all muscles, so that the loss weighs them by their variance, as R² does.
    scale = np.sqrt(np.nanvar(emg, axis=0, dtype=float).mean())
    if not scale:
        raise InputError("The EMG of the recordings does not vary, so there is nothing to learn.")
    mean = np.nanmean(emg, axis=0, dtype=float) * standardise
    parts = np.full_like(mean, scale if standardise else 1), mean, *output_range(emg)
    return EmgUnits(*(part.astype(np.float32) for part in parts))
