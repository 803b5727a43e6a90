import numpy as np
import pytest
import torch

from cortexserve.wire.decoding import Window
from models.emg.decoder import Layout
from models.emg.decoders.cortexfm.fast import CortexFMStepper
from models.emg.decoders.cortexfm.network import CortexFMSizes
from models.emg.decoders.loading import load_decoder
from models.emg.scores import r2
from tests.support.decoders import CPU, TINY, calibrate, day, decode, pretrain_arguments, tiny_model
from tests.support.kernels import force_generation
from training import pretrain

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda")


def errors(network, stepper, windows):
    """The relative errors of the features and of the EMG, against the plain pass in float32."""
    with torch.no_grad():
        expected = [part.cpu().numpy() for part in network.to(CUDA).decode(windows.to(CUDA))]
    found = np.split(stepper.run(windows), [network.feature_count], axis=1)
    return [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)]


@pytest.mark.parametrize(
    ("units", "muscles", "sizes"),
    [
        (64, 16, CortexFMSizes()),
        (96, 14, CortexFMSizes()),
        (41, 19, CortexFMSizes(layers=2)),
        (1024, 64, CortexFMSizes(layers=3)),
        (24, 3, TINY["cortexfm"]),
    ],
)
@pytest.mark.parametrize("generation", [None, 80, 89, 90], ids=["own", "sm_80", "sm_89", "sm_90"])
def test_half_precision_graphs_agree_with_the_plain_pass_at_every_batch_size(
    monkeypatch, generation, units, muscles, sizes
):
    """sm_86 and sm_120 have the block sizes of sm_89, and sm_100 those of sm_90."""
    if generation:
        force_generation(monkeypatch, generation)
    layout = Layout(units, tuple(map(str, range(muscles))), 0.02)
    network = tiny_model("cortexfm", layout, sizes, noise=0.03).network
    stepper = CortexFMStepper(network, CUDA)
    assert not stepper.choice.fallbacks
    for batch in (1, 5, 64, 70, 1):
        found = errors(network, stepper, torch.randn(batch, sizes.window, units))
        assert 1e-6 < min(found) <= max(found) < 1e-2


def test_weights_that_overflow_half_precision_give_the_float32_answer():
    layout = Layout(64, tuple(map(str, range(16))), 0.02)
    network = tiny_model("cortexfm", layout, CortexFMSizes(layers=2), noise=0.03).network
    network.backbone.layers[0].linear1.weight.data *= 1e6
    assert max(errors(network, CortexFMStepper(network, CUDA), torch.randn(3, 64, 64))) < 1e-4


@pytest.mark.parametrize(("kind", "steps", "floor"), [("stream", 200, 0.6), ("cortexfm", 300, 0.4)])
def test_graphed_training_learns_and_scores_alike_on_both_devices(tmp_path, kind, steps, floor):
    pretrain.main([*pretrain_arguments(tmp_path, kind, steps), "--device", "cuda"])
    scores, recording = [], day(0)
    for device in (CUDA, CPU):
        decoder = load_decoder(tmp_path / "out", device)
        calibration, _ = calibrate(decoder, [Window(recording.spikes[:1440])])
        scores.append(r2(recording.emg[1440:], decode(decoder, calibration, recording.spikes)[1440:]))
    assert scores[0] > floor
    assert scores[0] == pytest.approx(scores[1], abs=0.002)
