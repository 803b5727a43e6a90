"""Full-size models with random weights, and their stock forward passes, which are the baselines."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from cortexserve.simulate.recordings import M1_MUSCLES, simulate_recording
from models.emg.decoder import Layout
from models.emg.decoders.cortexfm.network import CortexFM
from models.emg.decoders.loading import KINDS, DecoderModel, EmgUnits
from models.emg.decoders.stream import Stream
from models.emg.scaling import measure_units

M1 = Layout(64, tuple(M1_MUSCLES), 0.02)


def random_model(kind: str, **changes: int) -> DecoderModel:
    """Timing does not depend on what the weights have learned."""
    torch.manual_seed(0)
    network_class, sizes_class, _ = KINDS[kind]
    sizes, ones = sizes_class(**changes), np.ones(len(M1.muscles), np.float32)
    statistics = measure_units(simulate_recording(seconds=20).spikes, M1.bin_size_s)
    units = EmgUnits(ones, 0 * ones, -10 * ones, 10 * ones)
    return DecoderModel(kind, M1, sizes, network_class(M1, sizes).eval(), "standard", statistics, units, {})


def with_stock_encoder(network: CortexFM) -> CortexFM:
    """The same weights in `nn.TransformerEncoder`, as the card builds it."""
    sizes, stock = network.sizes, copy.deepcopy(network)
    layer = nn.TransformerEncoderLayer(
        sizes.width, sizes.heads, sizes.feedforward, sizes.dropout, "gelu", batch_first=True, norm_first=True
    )
    encoder = nn.TransformerEncoder(
        layer, sizes.layers, nn.LayerNorm(sizes.width), enable_nested_tensor=False
    )
    encoder.load_state_dict(network.backbone.state_dict())
    stock.backbone = encoder.to(network.modality.device)  # type: ignore[assignment]
    return stock.train(network.training)


class StockWindow(nn.Module):
    def __init__(self, network: CortexFM) -> None:
        super().__init__()
        self.network = with_stock_encoder(network)

    def forward(self, windows: Tensor) -> Tensor:
        return self.network.decode(windows)[1]


class StockStep(nn.Module):
    """One bin of `stream` in plain torch: counts (batch, units) and state (batch, layers, hidden)."""

    def __init__(self, model: DecoderModel) -> None:
        super().__init__()
        assert isinstance(model.network, Stream)
        self.network = model.network
        self.mean = torch.from_numpy(model.statistics.root_mean)
        self.deviation = torch.from_numpy(model.statistics.root_deviation) + 0.2

    def forward(self, counts: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        latent = self.network.embed(((counts.sqrt() - self.mean) / self.deviation).clamp(-4, 4))
        levels = []
        for block, level in zip(self.network.blocks, state.unbind(1), strict=True):
            levels.append(torch.lerp(block.expand(latent), level, block.decay_logit.sigmoid()))
            latent = latent + block.contract(nn.functional.silu(levels[-1]))
        return self.network.emg_head(latent), torch.stack(levels, dim=1)
