"""CortexFM in service: a rolling window per session, through the fastest path that works on the device."""

import copy
from functools import cache

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from models.emg.decoder import Layout
from models.emg.decoders.cortexfm.network import CortexFM
from models.emg.decoders.cortexfm.onednn import OneDnn
from models.emg.decoders.cortexfm.shortcut import Shortcut
from models.tuning import (
    HALF,
    SINGLE,
    Forward,
    Graphed,
    TunedPath,
    choose_path,
    require_triton,
    shared_memory,
)

CUDA_BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# On a CPU, larger batches fall out of the cache and only make others wait.
CPU_TOKENS_AT_ONCE = 2048
# With fewer tokens in a window, oneDNN's calls cost more than its products save.
ONEDNN_FROM_TOKENS = 256


def on_triton(shortcut: Shortcut) -> Forward:
    """Float16 products in our own kernels. The residual stream stays in float32."""
    device = shortcut.network.modality.device
    require_triton(device)
    from models.emg.decoders.cortexfm.fused import Fused, blocks_for

    return Fused(shortcut, max(CUDA_BATCH_SIZES), blocks_for(shared_memory(device)))


def under_autocast(shortcut: Shortcut) -> Forward:
    def forward(windows: Tensor) -> tuple[Tensor]:
        with torch.autocast(windows.device.type, torch.float16, cache_enabled=False):
            return (torch.cat([part.float() for part in shortcut(windows)], dim=1),)

    return forward


def tuned_paths(network: CortexFM, gpu: bool) -> list[TunedPath]:
    """The paths that suit the network's sizes, fastest first. Each takes and gives tensors on the CPU."""
    sizes, shortcut = network.sizes, cache(lambda: Shortcut(network))

    def graphed(side_by_side: Forward) -> Forward:
        row = network.modality.new_zeros(sizes.window, len(network.spike_tokenizer.units))
        graphs = Graphed(side_by_side, row, CUDA_BATCH_SIZES)
        return lambda windows: graphs(windows)[0].tensor_split([network.feature_count], dim=1)

    paths = []
    card_shape = (sizes.width, sizes.heads, sizes.feedforward, sizes.window) == (192, 6, 768, 64)
    if gpu and card_shape and sizes.layers > 1 and network.muscle_count <= 64:
        paths.append(TunedPath("triton", HALF, lambda: graphed(on_triton(shortcut()))))
    if gpu:
        paths.append(TunedPath("float16", HALF, lambda: graphed(under_autocast(shortcut()))))
    elif sizes.window * (1 + network.muscle_count) >= ONEDNN_FROM_TOKENS:
        paths.append(TunedPath("onednn", SINGLE, lambda: OneDnn(shortcut())))
    return [*paths, TunedPath("float32", SINGLE, lambda: _from_cpu(shortcut(), network.modality.device))]


def _from_cpu(forward: Forward, device: torch.device) -> Forward:
    return lambda windows: tuple(part.cpu() for part in forward(windows.to(device)))


class CortexFMStepper:
    """A session's state is the scaled input of the window's earlier bins, zeros at the start."""

    def __init__(self, network: CortexFM, device: torch.device) -> None:
        network, gpu = copy.deepcopy(network).to(device).eval(), device.type == "cuda"
        self.device = str(device)
        self._window, self._features = network.sizes.window, network.feature_count
        on_cpu = max(1, CPU_TOKENS_AT_ONCE // (self._window * (1 + network.muscle_count)))
        self.slice_bins = max(CUDA_BATCH_SIZES) if gpu else on_cpu
        self._plain = _from_cpu(network.decode, device)
        shape, random = (self._window, len(network.spike_tokenizer.units)), torch.Generator().manual_seed(0)
        # On a GPU, one window and several go through different kernels.
        batches = [torch.randn(size, *shape, generator=random) for size in ((1, 5) if gpu else (1,))]
        self.choice = choose_path("cortexfm", tuned_paths(network, gpu), self._plain, batches)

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

    @torch.inference_mode()
    def run(self, windows: Tensor) -> np.ndarray:
        """Windows (batch, window, units) to features and EMG, side by side."""
        outputs = np.concatenate([part.numpy() for part in self.choice.forward(windows)], axis=1)
        # An extreme window can overflow half precision. It alone is redone, so that no other's result moves.
        for row in np.flatnonzero(~np.isfinite(outputs).all(axis=1)).tolist():
            outputs[row] = torch.cat(self._plain(windows[row, None]), dim=1)[0].numpy()
        return outputs
