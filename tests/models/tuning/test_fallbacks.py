"""A tuned path that fails to build, to run or to agree gives way to the next."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from cortexserve.atlas import atlas_for
from models.connectome.cortex import fast as cortex_fast
from models.connectome.cortex.model import CortexModel
from models.connectome.cortex.network import Cortex, CortexConfig
from models.emg.decoder import Layout
from models.emg.decoders.cortexfm import onednn
from models.emg.decoders.cortexfm.fast import CortexFMStepper, tuned_paths
from models.emg.decoders.cortexfm.network import CortexFMSizes
from models.emg.decoders.cortexfm.shortcut import Shortcut
from models.emg.decoders.loading import TrainedDecoder
from models.tuning import HALF, SINGLE, Choice, TunedPath, choose_path
from tests.support.decoders import CPU, tiny_model
from training.core.step import Schedule, Stepper

LAYOUT = Layout(9, tuple("abcdefg"), 0.02)


def small_model(layers=3):
    """Just enough tokens for oneDNN."""
    sizes = CortexFMSizes(width=16, heads=2, layers=layers, feedforward=32, positions=32, window=32)
    return tiny_model("cortexfm", LAYOUT, sizes, noise=0.3)


def broken(*_, **__):
    raise RuntimeError("out of resource:\n  shared memory")


def assert_plain(network, found, windows):
    with torch.no_grad():
        np.testing.assert_allclose(found, torch.cat(network.decode(windows), dim=1), atol=1e-4)


def test_the_first_path_that_builds_runs_and_agrees_on_every_batch_serves(caplog):
    paths = [
        TunedPath("unbuilt", HALF, broken),
        TunedPath("unlaunched", HALF, lambda: broken),
        TunedPath("infinite", HALF, lambda: lambda x: (x / 0,)),
        TunedPath("wrong when batched", HALF, lambda: lambda x: (2 * x[[0] * len(x)],)),
        TunedPath("inexact", SINGLE, lambda: lambda x: (2.002 * x,)),
        TunedPath("good", HALF, lambda: lambda x: (2.002 * x,)),
        TunedPath("slower", HALF, broken),
    ]
    choice = choose_path("toy", paths, lambda x: (2 * x,), [torch.ones(1), torch.arange(3.0)])
    assert choice.name == "good" and choice.forward(torch.ones(1))[0] == pytest.approx(2.002)
    assert list(choice.fallbacks) == [path.name for path in paths[:5]]
    assert choice.fallbacks["unbuilt"] == "RuntimeError: out of resource: shared memory"
    assert choice.fallbacks["inexact"] == "It differs from the plain pass by 0.001, and the limit is 0.0001."
    assert all(reason in caplog.text for reason in choice.fallbacks.values())
    assert "toy runs on its good path" in caplog.text


@pytest.mark.parametrize("path", ["onednn", "float32", "plain"])
def test_cortexfm_gives_the_plain_answer_on_each_path_and_describes_it(monkeypatch, path):
    if path == "float32":
        monkeypatch.setattr(onednn, "attend", lambda query, key, value: query)
    if path == "plain":
        monkeypatch.setattr(Shortcut, "attend_first", broken)
    model, windows = small_model(), torch.randn(3, 32, 9)
    description = TrainedDecoder(model, CPU).description
    assert [*description["fallbacks"], description["path"]] == ["onednn", "float32", "plain"][
        : len(description["fallbacks"]) + 1
    ]
    assert description["path"] == path
    assert_plain(model.network, CortexFMStepper(model.network, CPU).run(windows), windows)


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_onednn_gives_a_window_the_same_bits_in_any_batch(layers):
    network, windows = small_model(layers).network, torch.randn(4, 32, 9)
    stepper = CortexFMStepper(network, CPU)
    assert stepper.choice.name == "onednn"
    together = stepper.run(windows)
    assert_plain(network, together, windows)
    np.testing.assert_array_equal(together, np.concatenate([stepper.run(one) for one in windows.split(1)]))


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([0.1, 1, 4, 30]), st.sampled_from([0, 20]))
def test_attention_with_no_maximum_is_a_softmax_at_any_scale(queries, keys, scale, offset):
    torch.manual_seed(queries)
    query, key, value = scale * torch.randn(2, queries, 8), *(scale * torch.randn(2, 2, keys, 8) + offset)
    expected = (query.double() @ key.double().mT / 8**0.5).softmax(-1) @ value.double()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onednn, "SCORES_AT_ONCE", 300)
        assert (onednn.attend(query, key, value) - expected).norm() < 1e-4 * expected.norm()


def test_a_window_that_overflows_is_redone_alone():
    network, windows = small_model().network, torch.randn(2, 32, 9)
    stepper = CortexFMStepper(network, CPU)
    stepper.choice = Choice(
        "half", lambda _: (torch.ones(2, 16), torch.tensor([[1.0] * 7, [np.nan] * 7])), {}
    )
    found = stepper.run(windows)
    assert (found[0] == 1).all()
    assert_plain(network, found[1:], windows[1:])


@pytest.mark.parametrize(
    ("capability", "reason"), [((7, 5), "need an Ampere or later GPU"), ((8, 9), "Triton is not installed")]
)
def test_a_gpu_that_cannot_run_the_kernels_gets_torchs_half_precision(monkeypatch, capability, reason):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr("models.tuning.find_spec", lambda name: None)
    network = tiny_model("cortexfm", Layout(9, ("a",), 0.02), CortexFMSizes(layers=2), noise=0.03).network
    choice = choose_path("cortexfm", tuned_paths(network, gpu=True), network.decode, [torch.randn(2, 64, 9)])
    assert choice.name == "float16" and reason in choice.fallbacks["triton"]


@pytest.mark.parametrize(("path", "tolerance"), [("onednn", SINGLE), ("float16", HALF), ("plain", 1e-6)])
def test_cortex_serves_by_the_first_path_that_agrees(monkeypatch, path, tolerance):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    if path == "plain":
        monkeypatch.setattr(cortex_fast, "attend", lambda packed, *_: packed[:, :1024])
    torch.manual_seed(0)
    network = Cortex(CortexConfig(stem=8, layers=1, feedforward=8, reconstructor=8)).eval()
    model, edges = CortexModel(atlas_for(100), np.zeros((1, 4950), np.float32), network), torch.randn(2, 4950)
    model.tune(gpu=path != "onednn")
    described = model.describe()
    assert (described["path"], described["precision"]) == (path, path if path == "float16" else "float32")
    assert ("Ampere" in described["fallbacks"].get("triton", "")) == (path != "onednn")
    assert ("differs" in described["fallbacks"].get("float16", "")) == (path == "plain")
    expected = network(edges)[0].detach().numpy()
    error = np.linalg.norm(model.run(edges[:, None].numpy()).embeddings - expected)
    assert error < tolerance * np.linalg.norm(expected)


class Layers(nn.Sequential):
    def forward(self, rows):  # torch's own containers are never compiled
        return super().forward(rows)


class Objective(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = Layers(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))

    def forward(self, rows):
        return {"loss": (self.layers(rows + torch.randn_like(rows)) - 1).square().mean()}


def trained(backend=None):
    torch.compiler.reset()
    torch.manual_seed(0)
    objective = Objective()
    if backend:
        objective.layers.compile(backend=backend)
    groups = [{"params": list(objective.parameters()), "lr": 0.1}]
    stepper = Stepper(objective, groups, Schedule(5, 6, 1, 0.0), CPU)
    for step in range(5):
        stepper(step, [torch.randn(6, 4)])
    return torch.cat([weight.detach().flatten() for weight in objective.parameters()])


BACKENDS = {
    "shared memory": broken,
    "out of resource": lambda graph, _: broken,
    "differs from the plain pass": lambda graph, _: lambda *inputs: [2 * graph(*inputs)[0]],
}


@pytest.mark.parametrize("reason", BACKENDS)
def test_training_goes_on_uncompiled_if_the_compiled_parts_fail(caplog, reason):
    torch.testing.assert_close(trained(BACKENDS[reason]), trained(), rtol=0, atol=0)
    assert "without torch.compile" in caplog.text and reason in caplog.text


def test_sound_compiled_parts_are_used_and_the_check_leaves_no_trace(caplog):
    calls = []

    def counting(graph, _):
        return lambda *inputs: (calls.append(1), graph(*inputs))[1]

    torch.testing.assert_close(trained(counting), trained(), rtol=0, atol=0)
    assert len(calls) == 2 + 5 and "without torch.compile" not in caplog.text
