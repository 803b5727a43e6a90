"""A foreign CortexFM as one of our checkpoints, once it has reconstructed the user's recordings."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from cortexserve.errors import CheckpointError
from cortexserve.recording import Recording, read_recordings
from models.emg.calibration.fitting import MIN_BINS
from models.emg.decoders.cortexfm.network import CortexFM, CortexFMSizes
from models.emg.decoders.loading import DecoderModel
from models.emg.scores import r2
from training.core.options import override
from training.emg.data import EmgData, layout_of
from training.emg.outputs import labels
from training.emg.provenance import fitted_entry
from training.emg.readme import decoder_readme
from training.evaluate.days import OUTPUT_RANGE
from training.evaluate.masked import bits_per_spike, reconstruct_hidden
from training.import_checkpoint.matching import Fill

# The output range comes from so short a start that the rest of each recording can still be scored.
RANGE_SECONDS = 60.0
# The check takes this many windows of each recording, in a few stretches spread through it.
STRETCHES, WINDOWS_PER_STRETCH = 4, 16
FEWEST_STRETCH_BINS = 1024


def convert(
    fill: Fill, settings: Mapping[str, Any], options: Namespace, device: torch.device
) -> dict[str, Any]:
    """Write the checkpoint, and return its scores."""
    (sizes,) = override(settings, CortexFMSizes())
    recordings = read_recordings(options.data, for_training=True)
    layout = layout_of(recordings[0])
    network = CortexFM(layout, sizes).eval()
    origin = fill(network)

    range_bins = max(MIN_BINS, round(RANGE_SECONDS / layout.bin_size_s))
    starts = EmgData([one[:range_bins] for one in recordings], "none")
    seen = read_recordings(options.trained_on, for_training=True) if options.trained_on else []
    fitted = [*map(fitted_entry, seen), *(entry | {"stage": OUTPUT_RANGE} for entry in starts.fitted_on)]
    training = {"recipe": "imported", "imported": origin, "recordings": fitted}
    model = DecoderModel(
        "cortexfm", layout, sizes, network, "none", starts.statistics, starts.emg_units, training
    )

    scores = _masked_scores(model, recordings, sizes.window, device)
    if not all(score is not None and score > 0 for score in scores.values()):
        figures = " and ".join(
            f"{name} {'undefined' if s is None else f'{s:.3f}'}" for name, s in scores.items()
        )
        raise CheckpointError(
            f"The model does not beat the mean at filling in hidden spikes and EMG: {figures}, where both "
            "must be above 0. Nothing was written. Give recordings of the days that it was trained on, with "
            "the same order of units and muscles and the same EMG scale; check heads and window in --config, "
            "and any key map. Otherwise its forward pass is not the card's.",
            "failed_check",
        )
    model.save(options.out, scores, decoder_readme(model, scores))
    return scores


def _masked_scores(
    model: DecoderModel, recordings: Sequence[Recording], window: int, device: torch.device
) -> dict[str, float | None]:
    """Each score against a recording's own means, averaged over the recordings."""
    stretch = max(FEWEST_STRETCH_BINS, window * WINDOWS_PER_STRETCH)
    scores: dict[str, list[float | None]] = {"hidden_emg_r2": [], "hidden_bits_per_spike": []}
    for recording in recordings:
        firsts = range(0, max(1, len(recording) - stretch + 1), max(stretch, len(recording) // STRETCHES))
        columns = []
        for part in (recording[first : first + stretch] for first in firsts):
            log_rates, emg = reconstruct_hidden(model, part.spikes.astype(np.float32), part, device)
            columns.append((part.spikes[: len(emg)], log_rates, labels(part)[: len(emg)], emg))
        counts, log_rates, truth, emg = (np.concatenate(column) for column in zip(*columns, strict=True))
        scores["hidden_emg_r2"].append(r2(truth, emg) if np.isfinite(emg).all() else None)
        scores["hidden_bits_per_spike"].append(bits_per_spike(counts, log_rates))
    return {name: None if None in days else float(np.array(days).mean()) for name, days in scores.items()}
