"""How well CortexFM fills in spikes and EMG that are hidden from it, as in the card's pretraining."""

import copy
import math

import numpy as np
import torch
from scipy.special import xlogy

from cortexserve.errors import InputError
from cortexserve.recording import Recording
from models.emg.decoders.cortexfm.network import CortexFM
from models.emg.decoders.loading import DecoderModel
from training.emg.outputs import labels

WINDOWS_AT_ONCE = 8
# Keeps the rates of a network that is far off finite, and its score far below zero.
MAX_LOG_RATE = 30.0


@torch.inference_mode()
def reconstruct_hidden(
    model: DecoderModel, inputs: np.ndarray, recording: Recording, device: torch.device
) -> tuple[np.ndarray, np.ndarray]:
    """Log rates (bins, units) and EMG (bins, muscles), each value from a pass in which it was hidden.

    Half of the spike bins and half of the EMG values are hidden, then the other halves. `inputs` are the
    recording's scaled spikes; bins after its last whole window are left out.
    """
    assert isinstance(model.network, CortexFM)
    network, units = copy.deepcopy(model.network).to(device).eval(), model.emg_units
    window = network.sizes.window
    if len(recording) < window:
        raise InputError(f"{recording.name} has fewer bins to reconstruct than one window of {window}.")
    emg = np.nan_to_num((labels(recording) - units.mean) / units.scale)
    spike_windows, emg_windows = (
        torch.tensor(array[: len(array) // window * window]).unflatten(0, (-1, window)).split(WINDOWS_AT_ONCE)
        for array in (inputs, emg)
    )
    generator = torch.Generator().manual_seed(0)
    results = []
    for spikes, muscles in zip(spike_windows, emg_windows, strict=True):
        spike_half = (torch.rand(*spikes.shape[:2], 1, generator=generator) < 0.5).to(device)
        emg_half = (torch.rand(muscles.shape, generator=generator) < 0.5).to(device)
        spikes, muscles = spikes.to(device), muscles.to(device)
        log_rates, estimate = torch.zeros_like(spikes), torch.zeros_like(muscles)
        for hidden_spikes, hidden_emg in ((spike_half, emg_half), (~spike_half, ~emg_half)):
            spike_states, emg_states = network(spikes * ~hidden_spikes, muscles * ~hidden_emg)
            log_rates += network.spike_head(spike_states) * hidden_spikes
            estimate += network.emg_head(emg_states).squeeze(-1) * hidden_emg
        results.append((log_rates, estimate))
    rates, values = (torch.cat(parts).flatten(0, 1).cpu().numpy() for parts in zip(*results, strict=True))
    return rates, values * units.scale + units.mean


def bits_per_spike(counts: np.ndarray, log_rates: np.ndarray) -> float | None:
    """The Poisson log likelihood gained over each unit's mean count in these bins. None without spikes."""
    totals = counts.sum(axis=0, dtype=float)
    if not totals.any() or not np.isfinite(log_rates).all():
        return None
    log_rates = np.minimum(log_rates.astype(float), MAX_LOG_RATE)
    likelihood = (counts * log_rates - np.exp(log_rates)).sum()
    baseline = (xlogy(totals, totals / len(counts)) - totals).sum()
    return float((likelihood - baseline) / totals.sum() / math.log(2))
