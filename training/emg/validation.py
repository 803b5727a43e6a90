"""R² on the validation stretches, decoded as in service, by which a run chooses its weights."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from models.emg.decoders.cortexfm.network import CortexFM
from models.emg.decoders.stream import Stream
from models.emg.scores import r2
from training.core.step import Schedule
from training.emg.data import EmgData

MOST_WINDOWS = 2048


def stream_validation(
    network: Stream, data: EmgData, bins: np.ndarray, window: int
) -> Callable[[], dict[str, float]]:
    """Scores all of `bins`, in tiles that each follow a window in which the state settles."""
    tiles = np.unique(bins // window)[:, None] * window + np.arange(-window, window)
    wanted = torch.from_numpy(np.isin(tiles, bins) & (np.arange(2 * window) >= window))
    read = torch.from_numpy(tiles.clip(0, len(data.inputs) - 1))

    def validate() -> dict[str, float]:
        estimate = torch.cat([network(data.inputs[part])[1] for part in read.split(32)])
        return _score(data, read[wanted], estimate[wanted])

    return validate


def validation_windows(bins: np.ndarray, window: int, schedule: Schedule) -> Tensor:
    """For `cortexfm`, which needs one for each bin. A short run should not validate longer than it trains."""
    count = min(len(bins), MOST_WINDOWS, max(16, schedule.steps * schedule.batch_size // 40))
    ends = bins[np.linspace(0, len(bins) - 1, count).astype(int)]
    return torch.from_numpy(ends[:, None] - np.arange(window)[::-1])


def last_bin_score(network: CortexFM, data: EmgData, windows: Tensor) -> dict[str, float]:
    on_gpu = windows.is_cuda
    with torch.compiler.set_stance("force_eager"), torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
        parts = [
            network.decode(data.inputs[bins])[1].float() for bins in windows.split(128 if on_gpu else 16)
        ]
    return _score(data, windows[:, -1], torch.cat(parts))


def _score(data: EmgData, bins: Tensor, estimate: Tensor) -> dict[str, float]:
    truth = data.emg[bins].where(data.known[bins], torch.nan).cpu().numpy()
    score = (r2(truth, estimate.cpu().numpy()) or 0.0) if estimate.isfinite().all() else math.nan
    return {"score": score, "r2": score}
