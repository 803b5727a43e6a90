import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from torch import nn

from models.emg.decoder import Layout
from models.emg.decoders.cortexfm.network import CortexFM, CortexFMSizes
from models.emg.decoders.linear import LinearDecoder
from models.emg.decoders.stream import _Smooth
from models.emg.decoding import features_of
from tests.support.decoders import UNITS, tiny_decoder, tiny_model

M1 = Layout(64, tuple("abcdefghijklmnop"), 0.02)


def count(module):
    return sum(weight.numel() for weight in module.parameters())


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def test_cortexfm_has_the_cards_parameters():
    with torch.device("meta"):
        network = CortexFM(M1, CortexFMSizes())
    assert (count(network), count(network.backbone), count(network.emg_head)) == (
        5_044_994,
        4_449_024,
        37_633,
    )


@torch.no_grad()
def test_cortexfm_is_the_cards_formulas_through_torchs_own_encoder():
    network = tiny_model("cortexfm").network
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True, norm_first=True)
    stock = nn.TransformerEncoder(layer, 2, nn.LayerNorm(16), enable_nested_tensor=False).eval()
    stock.load_state_dict(network.backbone.state_dict())
    counts, emg = noise(2, 8, UNITS).abs().round(), noise(2, 8, 3)
    spike, muscle = network.spike_tokenizer, network.emg_tokenizer
    tokens = [torch.log(1 + spike.count_scale * counts) @ spike.units + spike.positions + network.modality[0]]
    for index in range(3):  # muscle by muscle, as on the card
        value = muscle.value(emg[..., index, None])
        tokens.append(muscle.muscles[index] + muscle.positions + value + network.modality[1])
    expected = stock(torch.cat(tokens, dim=1)).unflatten(1, (4, 8))
    spike_states, emg_states = network(counts, emg)
    torch.testing.assert_close(spike_states, expected[:, 0])
    torch.testing.assert_close(emg_states, expected[:, 1:].transpose(1, 2))


@torch.no_grad()
def test_a_negative_count_scale_gives_no_nan():
    network = tiny_model("cortexfm").network
    network.spike_tokenizer.count_scale.fill_(-2)
    assert network.decode(torch.full((1, 8, UNITS), 9.0))[1].isfinite().all()


@pytest.mark.parametrize("layers", [1, 2, 3])
@torch.no_grad()
def test_cortexfms_tuned_path_equals_the_plain_pass_on_each_window(layers):
    sizes = CortexFMSizes(width=16, heads=2, layers=layers, feedforward=32, positions=8, window=8)
    model, inputs = tiny_model("cortexfm", sizes=sizes, noise=0.3), noise(20, UNITS)
    found = features_of(tiny_decoder("cortexfm", sizes=sizes, noise=0.3), model.layout, inputs.numpy())
    padded = torch.cat([torch.zeros(7, UNITS), inputs])
    expected = model.network.decode(torch.stack([padded[first : first + 8] for first in range(20)]))
    for part, oracle in zip(found, expected, strict=True):
        assert np.linalg.norm(part - oracle.numpy()) < 1e-4 * oracle.norm()


@torch.no_grad()
def test_streams_numpy_step_equals_the_network():
    model, inputs = tiny_model("stream", noise=0.3), noise(600, UNITS)
    found = features_of(tiny_decoder("stream", noise=0.3), model.layout, inputs.numpy())
    for part, oracle in zip(found, model.network(inputs[None]), strict=True):
        assert np.linalg.norm(part - oracle[0].numpy()) < 1e-4 * oracle.norm()


@torch.no_grad()
def test_stream_is_causal():
    network, inputs = tiny_model("stream").network, noise(1, 40, UNITS)
    changed = inputs.clone()
    changed[:, 30:] = 0
    difference = (network(inputs)[1] - network(changed)[1]).abs().sum((0, 2))
    assert not difference[:30].any() and difference[30:].all()


def test_the_smoothers_gradient_matches_finite_differences():
    drive, decay = noise(7, 2, 3).double().requires_grad_(), torch.tensor([0.1, 0.5, 0.9]).double()
    assert torch.autograd.gradcheck(_Smooth.apply, (drive, decay.requires_grad_()))


def test_linear_is_three_exponential_filters():
    inputs = noise(300, 64).numpy()
    features, prediction = features_of(LinearDecoder(), M1, inputs)
    decays = np.exp(-0.02 / np.array([0.05, 0.15, 0.5]))
    expected = np.hstack([lfilter([1 - decay], [1, -decay], inputs, axis=0) for decay in decays])
    np.testing.assert_allclose(features, expected, atol=1e-5)
    assert not prediction.any()
