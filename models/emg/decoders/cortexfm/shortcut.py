"""Only the work that the last bin needs. Every tuned path starts from this.

Two savings are exact. The EMG tokens are constant when decoding, and so is their attention to each other
in the first layer. The last layer needs queries for the last bin alone.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from models.emg.decoders.cortexfm.network import CortexFM, Layer


class Shortcut:
    """`CortexFM.decode` with the exact savings, in plain torch."""

    @torch.no_grad()
    def __init__(self, network: CortexFM) -> None:
        self.network = network
        self.layers = [layer for layer in network.backbone.layers if isinstance(layer, Layer)]
        silence = network.modality.new_zeros(1, network.sizes.window, network.muscle_count)
        self.emg_tokens = network.emg_tokens(silence)
        self.emg_projected = self.layers[0].project(self.emg_tokens)
        query, key, value = self.emg_projected
        self.emg_query = query * query.shape[-1] ** -0.5
        scores = self.emg_query @ key.mT
        self.emg_attended, self.emg_log_mass = scores.softmax(-1) @ value, scores.logsumexp(-1, keepdim=True)

    def __call__(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        spikes = self.network.spike_tokens(windows)
        tokens = torch.cat([spikes, self.emg_tokens.expand(len(windows), -1, -1)], dim=1)
        last_bin = slice(-self.network.muscle_count, None)
        for layer in self.layers:
            wanted = last_bin if layer is self.layers[-1] else slice(None)
            if layer is self.layers[0]:
                attended = self.attend_first(spikes)[:, :, wanted]
            else:
                query, key, value = layer.project(tokens)
                attended = scaled_dot_product_attention(query[:, :, wanted], key, value)
            tokens = layer.finish(tokens[:, wanted], attended)
        return self.network.read(self.network.backbone.norm(tokens))

    def attend_first(self, spikes: Tensor) -> Tensor:
        projected = self.layers[0].project(spikes)
        query, key, value = projected
        constant = self.emg_projected[1:].expand(-1, len(spikes), -1, -1, -1)
        all_keys, all_values = torch.cat([projected[1:], constant], dim=3)
        for_spikes = scaled_dot_product_attention(query, all_keys, all_values)
        # All the EMG keys together act as one more key, whose score is their log-sum-exp.
        log_mass = self.emg_log_mass.expand(len(spikes), -1, -1, -1)
        shares = torch.cat([self.emg_query @ key.mT, log_mass], dim=-1).softmax(-1)
        for_emg = shares[..., :-1] @ value + shares[..., -1:] * self.emg_attended
        return torch.cat([for_spikes, for_emg], dim=2)
