"""CortexFM's tuned path: a rolling window per session, and only the work that the last bin needs.

Two savings are exact. The EMG tokens are constant when decoding, and so is their attention to each other
in the first layer. The last layer needs queries for the last bin alone.
"""

import copy
from collections.abc import Callable

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from models.devices import Graphed, can_run_triton
from models.emg.decoder import Layout
from models.emg.decoders.cortexfm.network import CortexFM, Layer

CUDA_BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# On a CPU, larger batches fall out of the cache and only make others wait.
CPU_TOKENS_AT_ONCE = 2048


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
                attended = self._attend_first(spikes)[:, :, wanted]
            else:
                query, key, value = layer.project(tokens)
                attended = scaled_dot_product_attention(query[:, :, wanted], key, value)
            tokens = layer.finish(tokens[:, wanted], attended)
        return self.network.read(self.network.backbone.norm(tokens))

    def _attend_first(self, spikes: Tensor) -> Tensor:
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


def half_precision(shortcut: Shortcut) -> Callable[[Tensor], tuple[Tensor, ...]]:
    """The fastest float16 path for this model on its GPU. The residual stream stays in float32."""
    network, sizes = shortcut.network, shortcut.network.sizes
    card_shape = (sizes.width, sizes.heads, sizes.feedforward, sizes.window) == (192, 6, 768, 64)
    if (
        card_shape
        and sizes.layers > 1
        and network.muscle_count <= 64
        and can_run_triton(network.modality.device)
    ):
        from models.emg.decoders.cortexfm.fused import Fused

        return Fused(shortcut, max(CUDA_BATCH_SIZES))

    def under_autocast(windows: Tensor) -> tuple[Tensor, ...]:
        with torch.autocast("cuda", torch.float16, cache_enabled=False):
            return (torch.cat([part.float() for part in shortcut(windows)], dim=1),)

    return under_autocast


class CortexFMStepper:
    """A session's state is the scaled input of the window's earlier bins, zeros at the start."""

    def __init__(self, network: CortexFM, device: torch.device) -> None:
        self.device = str(device)
        self._window, self._features = network.sizes.window, network.feature_count
        self._shortcut = Shortcut(copy.deepcopy(network).to(device).eval())
        self._graphed = None
        self.slice_bins = max(1, CPU_TOKENS_AT_ONCE // (self._window * (1 + network.muscle_count)))
        if device.type == "cuda":
            row = torch.zeros(self._window, len(network.spike_tokenizer.units), device=device)
            self._graphed = Graphed(half_precision(self._shortcut), row, CUDA_BATCH_SIZES)
            self.slice_bins = max(CUDA_BATCH_SIZES)

    def start(self, layout: Layout) -> np.ndarray:
        return np.zeros((self._window - 1, layout.units), np.float32)

    def advance(
        self, states: np.ndarray, inputs: np.ndarray, layout: Layout
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        sessions, bins, units = inputs.shape
        history = np.concatenate([states, inputs], axis=1)
        windows = history if bins == 1 else sliding_window_view(history, (self._window, units), (1, 2)).copy()
        outputs = self.run(torch.from_numpy(windows.reshape(-1, self._window, units)))
        outputs = outputs.reshape(sessions, bins, -1)
        return history[:, bins:], outputs[..., : self._features], outputs[..., self._features :]

    def run(self, windows: Tensor) -> np.ndarray:
        """Windows (batch, window, units) to features and EMG, side by side."""
        if self._graphed:
            outputs = self._graphed(windows)[0].numpy()
            # Extreme weights can overflow the half-precision path; float32 then does the batch.
            if np.isfinite(outputs).all():
                return outputs
        with torch.inference_mode():
            return torch.cat(self._shortcut(windows.to(self.device)), dim=1).cpu().numpy()
