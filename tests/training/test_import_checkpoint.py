import argparse
import json
import pickle
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from cortexserve.cohort import Cohort, write_cohort
from cortexserve.errors import CheckpointError, InputError
from cortexserve.recording import write_recording
from cortexserve.simulate.recordings import simulate_recording
from models.connectome.cortex.network import Cortex, CortexConfig
from models.connectome.loading import load_connectome_model
from models.connectome.qc import assess
from models.emg.decoder import Layout
from models.emg.decoders.cortexfm.network import CortexFM, CortexFMSizes
from models.emg.decoders.loading import load_model
from tests.support.evaluation import CORTEXFM_SIZES, CPU, quick_model
from training.evaluate.days import shared_days
from training.import_checkpoint import command as import_checkpoint
from training.import_checkpoint.files import locate, read_tensors
from training.import_checkpoint.matching import match_tensors

RECORDING = simulate_recording(seconds=80, units=12, muscles=3)
CORTEX_SIZES = {
    "stem": 24,
    "tokens": 2,
    "width": 16,
    "layers": 1,
    "heads": 2,
    "feedforward": 20,
    "encoder": 18,
    "embedding": 8,
    "classifier": 4,
    "reconstructor": 14,
    "dropout": 0.0,
}
RENAMED = {
    "spike_tokenizer.units": "spike_tok.unit_proj.weight",
    "spike_tokenizer.positions": "spike_tok.pos",
    "spike_tokenizer": "spike_tok",
    "emg_tokenizer.muscles": "emg_tok.muscle_embed.weight",
    "emg_tokenizer.positions": "emg_tok.time_embed.weight",
    "emg_tokenizer.value": "emg_tok.value_mlp",
    "modality": "modality_embed.weight",
    "backbone.layers": "backbone.encoder.layers",
    "backbone.norm": "final_norm",
    "spike_head": "spike_recon.net",
    "emg_head.0": "emg_recon.ln",
    "emg_head.1": "emg_recon.fc1",
    "emg_head.3": "emg_recon.fc2",
    "projector": "contrastive.mlp",
}


def foreign(state, names=RENAMED):
    """The same weights as another author might hold them: other names, nn.Linear, a batch axis, a prefix."""
    state = dict(state)
    state["spike_tokenizer.units"] = state["spike_tokenizer.units"].T
    state["spike_tokenizer.positions"] = state["spike_tokenizer.positions"][None]
    state["spike_tokenizer.count_scale"] = state["spike_tokenizer.count_scale"][None]
    starts = {name: next(start for start in names if name.startswith(start)) for name in state}
    return {"model." + name.replace(starts[name], names[starts[name]], 1): state[name] for name in state}


def numbered_state(units=12, muscles=3, **sizes):
    """A CortexFM's tensors, no two values alike."""
    layout = Layout(units, tuple(map(str, range(muscles))), 0.02)
    state = CortexFM(layout, CortexFMSizes(**CORTEXFM_SIZES | sizes)).state_dict()
    return {name: torch.randn_like(tensor) for name, tensor in state.items()}


def assert_same(tensors, expected):
    torch.testing.assert_close(dict(tensors), dict(expected), rtol=0, atol=0)


def refusal(ours, theirs, key_map=None):
    with pytest.raises(CheckpointError) as caught:
        match_tensors(ours, theirs, key_map or {})
    return "\n".join([str(caught.value), *caught.value.__notes__])


def offered_map(message):
    return json.loads(message[message.index("{") :])


ELEVEN_LAYERS = numbered_state(layers=11)


@given(st.randoms(use_true_random=True))
def test_our_names_are_found_after_a_prefix_in_any_order(random):
    theirs = [(f"model.net.{name}", tensor) for name, tensor in ELEVEN_LAYERS.items()]
    random.shuffle(theirs)
    assert_same(match_tensors(ELEVEN_LAYERS, dict(theirs), {})[0], ELEVEN_LAYERS)


@pytest.mark.parametrize("kind", ["cortexfm", "cortex"])
def test_the_cards_sizes_match_by_order_alone(kind):
    with torch.device("meta"):
        layout = Layout(64, tuple(map(str, range(16))), 0.02)
        ours = (
            CortexFM(layout, CortexFMSizes()) if kind == "cortexfm" else Cortex(CortexConfig())
        ).state_dict()
    theirs = {f"t{number}": tensor for number, tensor in enumerate(ours.values())}
    assert match_tensors(ours, theirs, {})[1] == dict(zip(ours, theirs, strict=True))


def test_other_names_are_matched_by_order_around_the_key_map():
    ours = numbered_state()
    theirs = foreign(ours)
    assert_same(match_tensors(ours, theirs, {})[0], ours)
    theirs["model.modality_embed.weight"] = theirs.pop("model.modality_embed.weight")
    assert "model.final_norm.weight" in offered_map(refusal(ours, theirs))["backbone.norm.weight"]
    assert_same(match_tensors(ours, theirs, {"modality": "model.modality_embed.weight"})[0], ours)


def test_names_overrule_an_order_that_also_fits():
    ours = numbered_state()
    swapped = [name.replace("norm1", "#").replace("norm2", "norm1").replace("#", "norm2") for name in ours]
    assert_same(match_tensors(ours, {name: ours[name] for name in swapped}, {})[0], ours)


def test_look_alikes_are_refused_until_the_key_map_settles_them():
    ours = numbered_state()
    theirs, loose = dict(ours), {"spike_tokenizer.positions": "first", "emg_tokenizer.positions": "second"}
    for name, other in loose.items():
        theirs[other] = theirs.pop(name)
    key_map = offered_map(refusal(ours, theirs))
    assert {name: set(value.split(" | ")) for name, value in key_map.items()} == {
        name: {"first", "second"} for name in loose
    }
    with pytest.raises(InputError, match="no such tensor"):
        match_tensors(ours, theirs, key_map)
    assert set(offered_map(refusal(ours, theirs, {name: name for name in ours if name not in loose}))) == set(
        ours
    )
    assert_same(match_tensors(ours, theirs, {"emg_tokenizer.positions": "second"})[0], ours)


def test_a_square_table_needs_its_orientation():
    ours = numbered_state(units=16, projection=4)
    theirs, linear = foreign(ours), "model.spike_tok.unit_proj.weight"
    assert offered_map(refusal(ours, theirs)) == {"spike_tokenizer.units": linear}
    assert_same(match_tensors(ours, theirs, {"spike_tokenizer.units": f"{linear}.T"})[0], ours)


def test_every_tensor_must_be_used_and_filled():
    ours = numbered_state()
    assert "model.mask_token (16,)" in refusal(ours, foreign(ours) | {"model.mask_token": torch.zeros(16)})
    theirs = foreign(ours)
    del theirs["model.modality_embed.weight"]
    assert "modality (2, 16)" in refusal(ours, theirs)
    assert "no key map can help" in refusal(ours, foreign(numbered_state(units=13)))


@pytest.mark.parametrize(
    ("key_map", "message"),
    [
        ({"model.spike_tok.pos": "spike_tokenizer.positions"}, "Ours are the keys"),
        ({"modality": "model.spike_tok.pos"}, "stored as"),
        ({"modality": ["model.modality_embed.weight"]}, "no such tensor"),
        ({"modality": "model.modality_embed.weight.T"}, "stored as"),
        (
            dict.fromkeys(["spike_tokenizer.positions", "emg_tokenizer.positions"], "model.spike_tok.pos"),
            "twice",
        ),
    ],
)
def test_a_wrong_key_map_is_named(key_map, message):
    with pytest.raises(InputError, match=message):
        match_tensors(ELEVEN_LAYERS, foreign(ELEVEN_LAYERS), key_map)


def test_a_lightning_file_is_read_with_its_settings(tmp_path, monkeypatch):
    module = ModuleType("lightning_fabric.utilities.data")
    module.AttributeDict = type("AttributeDict", (dict,), {"__module__": module.__name__})
    for name in ("lightning_fabric", "lightning_fabric.utilities", module.__name__):
        monkeypatch.setitem(sys.modules, name, module)
    weights = {"b": torch.ones(2, dtype=torch.bfloat16), "a": torch.zeros(3)}
    content = {
        "epoch": np.int64(28),
        "state_dict": weights,
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(2)}}}],
        "callbacks": {"ModelCheckpoint": {"best": torch.tensor(0.26), "loss": np.float32(0.26)}},
        "hyper_parameters": module.AttributeDict(folder=Path("data"), more=argparse.Namespace(rate=1)),
    }
    torch.save(content, tmp_path / "a.ckpt")
    assert_same(read_tensors(tmp_path / "a.ckpt"), {"b": torch.ones(2), "a": torch.zeros(3)})
    torch.save(content | {"mean": np.ones(4)}, tmp_path / "a.ckpt")
    assert list(read_tensors(tmp_path / "a.ckpt")) == ["state_dict.b", "state_dict.a", "mean"]
    assert list(read_tensors(tmp_path / "a.ckpt", "state_dict")) == ["b", "a"]


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)


def test_no_code_in_a_file_is_run(tmp_path):
    path, content = (
        tmp_path / "a.pt",
        {"state_dict": {"a": torch.ones(2)}, "hook": MakesFolder(tmp_path / "ran")},
    )
    torch.save(content, path)
    with pytest.raises(CheckpointError, match="could run code"):
        read_tensors(path)
    path.write_bytes(pickle.dumps(content["hook"], protocol=2))
    with pytest.raises(CheckpointError):
        read_tensors(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([1, 2], "no named tensors"),
        ({"a": torch.tensor([np.nan])}, "NaN"),
        ({"a": torch.zeros(1).expand(10**6, 10**6)}, "larger than its data"),
        (nn.Linear(1, 1), "could run code"),
    ],
)
def test_unusable_files_are_named(tmp_path, content, message):
    torch.save(content, path := tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match=message):
        read_tensors(path)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(CheckpointError, match="damaged"):
        read_tensors(path)


def test_a_hub_file_is_asked_for_by_repository_revision_and_name(tmp_path, monkeypatch):
    asked = []

    def download(repository, name, revision):
        asked.append((repository, name, revision))
        return tmp_path / "snapshots/commit" / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert locate("hf://lab/model@v1/runs/best.ckpt") == tmp_path / "snapshots/commit/runs/best.ckpt"
    assert asked == [("lab/model", "runs/best.ckpt", "v1")]
    with pytest.raises(CheckpointError, match="hf://owner/repo/file"):
        locate("hf://lab/model")


def convert(folder, content, kind, sizes, *more):
    torch.save(content, folder / "theirs.ckpt")
    options = ["--model", kind, "--data", folder / "data.npz", "--out", folder / "out", "--device", "cpu"]
    import_checkpoint.main(
        [*map(str, [folder / "theirs.ckpt", *options, *more]), "--config", json.dumps(sizes)]
    )
    return folder / "out"


@pytest.fixture(scope="module")
def trained():
    return quick_model("cortexfm", [RECORDING], 150).network.state_dict()


def test_a_cortexfm_that_reconstructs_is_imported_exactly(trained, tmp_path):
    write_recording(tmp_path / "data.npz", RECORDING)
    write_recording(part := tmp_path / "part.npz", RECORDING[:3500])
    content = {"state_dict": foreign(trained), "epoch": 3}
    model = load_model(convert(tmp_path, content, "cortexfm", CORTEXFM_SIZES, "--trained-on", part))
    assert_same(model.network.state_dict(), trained)
    assert (model.scaling, model.layout.muscles) == ("none", RECORDING.muscles)
    assert model.training["imported"]["key_map"]["spike_tokenizer.units"].endswith("unit_proj.weight.T")
    [[day]], _ = shared_days([RECORDING], [(model.layout, model.training)], 10)
    assert (day.group, day.start) == ("training days", 3500)
    assert model.training["recordings"][-1]["bins"] == 3000  # the output range was fitted on these
    with pytest.raises(InputError, match="choose another --out"):
        convert(tmp_path, content, "cortexfm", CORTEXFM_SIZES)


@pytest.mark.parametrize("fault", ["random", "layers", "muscles"])
def test_a_cortexfm_with_the_right_shapes_alone_is_not_written(trained, tmp_path, fault):
    write_recording(tmp_path / "data.npz", RECORDING)
    torch.manual_seed(0)
    state = {
        "random": numbered_state(),
        "layers": {name: tensor * ("out_proj" not in name) for name, tensor in trained.items()},
        "muscles": trained | {"emg_head.3.bias": trained["emg_head.3.bias"] + 1},
    }[fault]
    with pytest.raises(CheckpointError, match="does not beat the mean"):
        convert(tmp_path, foreign(state), "cortexfm", CORTEXFM_SIZES)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("inputs", ["fisher_z", "residuals"])
def test_a_cortex_is_imported_once_it_reconstructs(tmp_path, inputs):
    random = np.random.default_rng(0)
    vectors = (0.6 + random.normal(0, 0.2, (60, 2)) @ random.normal(size=(2, 45))).astype(np.float32)
    cohort = Cohort([f"s{number}" for number in range(60)], vectors, sites=["a", "b"] * 30)
    write_cohort(tmp_path / "data.npz", cohort)
    origin = vectors.mean(axis=0) * (inputs == "residuals")
    torch.manual_seed(0)
    network, edges = Cortex(CortexConfig(edges=45, **CORTEX_SIZES)), torch.tensor(vectors - origin)

    def theirs():
        renamed = {f"module.net_{name}": tensor for name, tensor in network.state_dict().items()}
        return {"model_state_dict": dict(sorted(renamed.items())), "val_acc": np.float64(0.63)}

    options = "cortex", CORTEX_SIZES, "--offsets", "none"
    with pytest.raises(CheckpointError, match="does not beat the mean"):
        convert(tmp_path, theirs(), *options)
    assert not (tmp_path / "out").exists()
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    for _ in range(80):
        optimizer.zero_grad()
        (network(edges)[1] - edges).square().mean().backward()
        optimizer.step()

    model = load_connectome_model(str(convert(tmp_path, theirs(), *options)), CPU)
    embeddings, reconstructions, _ = (part.detach().numpy() for part in network(edges))
    r2 = 1 - np.square(reconstructions + origin - vectors).sum() / (vectors.var(axis=0).sum() * 60)
    assert model.metrics["input"] == inputs
    assert model.metrics["reconstruction_r2"] == pytest.approx(r2, abs=1e-4)
    np.testing.assert_allclose([one.embedding for one in assess(model, cohort)], embeddings, atol=1e-4)
