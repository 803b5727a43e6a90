from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from app.settings import read_settings
from cortexserve.errors import InputError
from models.emg import Session, load_decoder
from tests.support.decoders import BIN_SIZE_S, day, tiny_checkpoint
from tests.support.service import calibration_body, in_process
from tests.support.streams import read_metrics, refusal

FIRST, SPIKES = day()[:600], day().spikes[600:900]


@pytest.fixture
def lab(tmp_path):
    sources = {
        name: tiny_checkpoint(tmp_path / name, "stream", seed=n) for n, name in enumerate(["old", "new"])
    }
    sources |= {"left": "linear", "right": "linear"}

    def serve(*names):
        return in_process(tmp_path, decoder=",".join(f"{name}={sources[name]}" for name in names or sources))

    def expected(name):
        session = Session(load_decoder(sources[name], "cpu"))
        session.calibrate(FIRST.spikes, FIRST.emg, bin_size_s=BIN_SIZE_S)
        return session.decode(SPIKES)

    return SimpleNamespace(serve=serve, expected=expected, sources=sources)


def calibrate(client, session, **query):
    answer = client.post("/calibrate", params={"session_id": session, **query}, json=calibration_body(FIRST))
    return answer.json()["decoder"]


def post(client, session, **query):
    return client.post("/decode", params={"session_id": session, **query}, json={"spikes": SPIKES.tolist()})


def decodes_on(lab, client, session, name, source=None):
    answer = post(client, session).json()
    np.testing.assert_allclose(answer["emg"], lab.expected(source or name), atol=1e-4)
    return answer["decoder"] == name


def test_each_session_stays_with_its_decoder_through_restarts(lab):
    with lab.serve() as client:
        models = client.get("/models").json()
        assert list(models["decoders"]) == list(lab.sources) and models["decoder"]["name"] == "old"
        assert [facts["model"] for facts in models["decoders"].values()] == ["stream"] * 2 + ["linear"] * 2
        before = read_metrics(client)
        for name in lab.sources:
            assert calibrate(client, name, decoder=name) == calibrate(client, name) == name
            assert decodes_on(lab, client, name, name)
        after = read_metrics(client)
        assert (
            after["bins_total new"] - before["bins_total new"] == len(SPIKES) and after["sessions right"] == 1
        )
    with lab.serve("right", "new", "left", "old") as client:
        assert all(decodes_on(lab, client, name, name) for name in lab.sources)
    with in_process(
        lab.sources["new"] + "/..", decoder=["linear", "renamed=" + lab.sources["new"]]
    ) as client:
        assert decodes_on(lab, client, "new", "renamed", "new")


def test_only_a_calibration_moves_a_session(lab):
    with lab.serve() as client:
        assert calibrate(client, "s") == "old"
        saved = client.get("/sessions/s/calibration").content
        assert refusal(post(client, "s", decoder="new")) == (409, "wrong_decoder")
        assert refusal(post(client, "s", decoder="newer")) == (422, "unknown_decoder")
        assert calibrate(client, "s", decoder="new") == "new" and decodes_on(lab, client, "s", "new")
        assert refusal(client.put("/sessions/s/calibration?decoder=new", content=saved)) == (
            409,
            "wrong_model",
        )
        assert client.put("/sessions/s/calibration", content=saved).json()["decoder"] == "old"
    with lab.serve() as client:
        assert decodes_on(lab, client, "s", "old")
        calibrate(client, "s", decoder="right")
        assert client.delete("/sessions/s").is_success and client.get("/sessions/s").status_code == 404


def test_workers_keep_the_weights_that_are_served(lab, tmp_path):
    expected = lab.expected("old")
    with lab.serve("old") as client:
        tiny_checkpoint(tmp_path / "old", "stream", seed=9)
        calibrate(client, "s")
        np.testing.assert_allclose(post(client, "s").json()["emg"], expected, atol=1e-4)


def test_the_settings_that_name_decoders(tmp_path, monkeypatch):
    folder = tmp_path / "rate=0.1,seed=2"
    folder.mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CORTEXSERVE_DECODER", "a=runs/a, b=hf://lab/b@v1,linear")
    assert read_settings().decoder_sources() == [("a", "runs/a"), ("b", "hf://lab/b@v1"), (None, "linear")]
    given = read_settings(decoder=[folder.name, f"c={folder}"])
    assert given.decoder_sources() == [(None, folder.name), ("c", str(folder))]
    with (
        pytest.raises(InputError, match="Two decoders are named linear"),
        in_process(".", decoder="linear,linear"),
    ):
        pass


def test_each_decoder_has_examples_that_work(lab):
    with lab.serve("new", "left") as client:
        paths = client.get("/openapi.json").json()["paths"]
        for name, path in product(("new", "left"), ("/calibrate", "/decode")):
            operation = paths[path]["post"]
            own = {one["name"]: one["examples"][name] for one in operation["parameters"] if "examples" in one}
            body = operation["requestBody"]["content"]["application/json"]["examples"][name]["value"]
            query = {key: example["value"] for key, example in own.items()}
            assert client.post(path, params=query, json=body).json()["decoder"] == name
        assert "left" not in client.get("/console/openapi.json").text.split('"')
