import httpx
import numpy as np
import pytest
from huggingface_hub import constants, file_download

from cortexserve.cohort import write_cohort
from cortexserve.errors import CheckpointError
from cortexserve.simulate.cohorts import simulate_cohort
from models.checkpoints import load_checkpoint
from tests.support.decoders import day, decode, pretrain_arguments, tiny_checkpoint, tiny_decoder
from tests.support.hub import hub_environment, running_hub
from tests.support.service import served
from training import pretrain
from training.abide import command as abide


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        yield hub


def publish(hub, folder, seed):
    tiny_checkpoint(folder, "stream", seed=seed)
    return hub.publish_folder("lab/decoder", folder), load_checkpoint(folder).fingerprint


def test_a_pinned_revision_stays_put_while_main_moves(hub, tmp_path):
    old_commit, old = publish(hub, tmp_path / "old", seed=1)
    _, new = publish(hub, tmp_path / "new", seed=2)
    assert old != new
    assert load_checkpoint(f"hf://lab/decoder@{old_commit}").fingerprint == old
    assert load_checkpoint("hf://lab/decoder").fingerprint == new


@pytest.mark.parametrize("name", ["hf://lab/other", "hf://lab/decoder@nowhere", "hf://"])
def test_a_missing_repository_or_revision_is_named(hub, tmp_path, name):
    publish(hub, tmp_path / "model", seed=1)
    with pytest.raises(CheckpointError, match=f"Cannot fetch {name}"):
        load_checkpoint(name)


def test_the_cache_serves_when_the_hub_is_down(hub, tmp_path):
    commit, fingerprint = publish(hub, tmp_path / "model", seed=1)
    load_checkpoint("hf://lab/decoder")
    hub.shutdown()
    hub.server_close()
    assert load_checkpoint("hf://lab/decoder").fingerprint == fingerprint
    assert load_checkpoint(f"hf://lab/decoder@{commit}").fingerprint == fingerprint


@pytest.mark.parametrize("cut_at", ["config.json", "model.safetensors", "metrics.json"])
def test_after_an_interrupted_update_the_last_whole_commit_serves_offline(
    hub, tmp_path, monkeypatch, caplog, cut_at
):
    old_commit, old = publish(hub, tmp_path / "old", seed=1)
    load_checkpoint("hf://lab/decoder")
    other_commit, _ = publish(hub, tmp_path / "other", seed=2)
    load_checkpoint(f"hf://lab/decoder@{other_commit}")  # Whole and newer, but never what the name gave.
    _, new = publish(hub, tmp_path / "new", seed=3)
    files = hub.commits["lab/decoder", hub.heads["lab/decoder"]]
    files[cut_at] += b"" if cut_at == "model.safetensors" else b" "  # The cache holds equal files only once.
    fetch = file_download.http_get

    def killed(url, *arguments, **options):
        if url.endswith(cut_at):
            raise KeyboardInterrupt
        fetch(url, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(file_download, "http_get", killed)
        load_checkpoint("hf://lab/decoder")
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert load_checkpoint("hf://lab/decoder").fingerprint == old and old_commit in caplog.text
        for revision in (hub.heads["lab/decoder"], "another-branch"):
            with pytest.raises(CheckpointError, match="Cannot fetch"):
                load_checkpoint(f"hf://lab/decoder@{revision}")
    assert load_checkpoint("hf://lab/decoder").fingerprint == new


def test_a_commit_that_lacks_the_weights_is_not_hidden_by_an_older_one(hub, tmp_path):
    publish(hub, tmp_path / "old", seed=1)
    load_checkpoint("hf://lab/decoder")
    hub.publish("lab/decoder", {"config.json": b"{}"})
    with pytest.raises(CheckpointError, match="Cannot fetch"):
        load_checkpoint("hf://lab/decoder")


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda data: data[:-100], "truncated"), (lambda data: data[:-2] + b"\x01\x02", "checksum")],
)
def test_damaged_weights_are_refused(hub, tmp_path, damage, message):
    tiny_checkpoint(tmp_path / "model", "stream")
    weights = tmp_path / "model" / "model.safetensors"
    weights.write_bytes(damage(weights.read_bytes()))
    hub.publish_folder("lab/decoder", tmp_path / "model")
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint("hf://lab/decoder")


def test_pushing_makes_a_private_repository_of_the_four_files(hub, tmp_path):
    pretrain.main([*pretrain_arguments(tmp_path, "stream", 5), "--push-to-hub", "lab/mine"])
    files = hub.commits["lab/mine", hub.heads["lab/mine"]]
    assert sorted(files) == ["README.md", "config.json", "metrics.json", "model.safetensors"]
    assert hub.private["lab/mine"]
    assert b"For research only" in files["README.md"]
    assert load_checkpoint("hf://lab/mine").fingerprint == load_checkpoint(tmp_path / "out").fingerprint


def test_a_real_server_loads_both_models_by_their_hub_names(hub, tmp_path):
    cohort = simulate_cohort(subjects=40, sites=2)
    write_cohort(tmp_path / "cohort.npz", cohort)
    data = ["--data", str(tmp_path / "cohort.npz"), "--out", str(tmp_path / "tangent")]
    abide.main([*data, "--model", "tangent", "--push-to-hub", "lab/connectome"])
    tiny_checkpoint(tmp_path / "decoder", "cortexfm")
    hub.publish_folder("lab/decoder", tmp_path / "decoder")
    names = "--decoder", "hf://lab/decoder", "--connectome", "hf://lab/connectome"
    with served(tmp_path, *names, env=hub_environment(hub, tmp_path / "home")) as server:
        spikes = day().spikes[:12]
        answer = httpx.post(
            f"{server.url}/decode?session_id=a&uncalibrated=true", json={"spikes": spikes.tolist()}
        ).json()
        models = httpx.get(f"{server.url}/models").json()
    decoder = tiny_decoder("cortexfm")
    np.testing.assert_allclose(answer["emg"], decode(decoder, decoder.uncalibrated, spikes), atol=1e-2)
    assert models["connectome"]["fingerprint"] == load_checkpoint(tmp_path / "tangent").fingerprint
