"""The README, the four guides and the client's examples, with shorter trainings."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import r2_score

from app.cli import dispatch
from tests.support.decoders import day, pretrain_arguments
from tests.support.guides import Reader
from tests.support.matlab import lab_struct, save_matlab


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CORTEXSERVE_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    reader = Reader(monkeypatch)
    with reader.service:
        yield reader


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def test_the_readme(reader):
    reader.follow("README.md")
    calibration, decoded, embedded = map(json.loads, reader.answers)
    assert calibration["applied"] and calibration["r2_after"] > 0.5
    assert decoded["calibrated"] and np.shape(decoded["emg"]) == (1, len(calibration["muscles"]))
    [subject] = embedded["subjects"]
    assert len(subject["embedding"]) == 205 and subject["qc"]["flags"] == ["unknown_site"]


def test_a_rigs_day(reader, tmp_path):
    monday = day(seconds=150.0)
    save_matlab(tmp_path / "monday.mat", {"binnedData": lab_struct(monday)}, "7.3")
    quicker = {
        "training.pretrain": pretrain_arguments(tmp_path / "unused", "stream", 150)[-4:],
        "training.evaluate": ["--methods", "recorded", "ridge_probe"],
    }
    reader.follow("docs/day.md", quicker=quicker)
    names = reader.names
    np.testing.assert_array_equal(names["day"].spikes, monday.spikes)
    assert names["heard"].r2_live > 0.5 and names["heard"].learned_bins > 1000
    assert list(read_json("runs/scores/results.json")["decoders"]) == ["linear", "stream"]
    assert r2_score(monday.emg[-360:], names["emg"][-360:], multioutput="variance_weighted") > 0.5
    assert len(list(Path("records").iterdir())) == 4


def test_a_study_from_files_to_report(reader):
    reader.follow("docs/cohort.md")
    result = read_json("results/summary.json")["result"]
    assert result["people"] == 39 and result["p"] < 0.05
    assert result == reader.names["results"].summary["result"]


def test_training_the_two_cards_models(reader):
    quicker = {"training.pretrain": ["--steps", "20"], "training.abide": ["--steps", "4"]}
    reader.follow("docs/training.md", until="Change the recipe", quicker=quicker)
    replayed = np.load("runs/replay/predictions.npz")
    assert r2_score(replayed["recorded"], replayed["predicted"], multioutput="variance_weighted") > 0.2
    [explained] = map(json.loads, reader.answers)
    assert explained["model"] == "cortex" and len(explained["edges"]) == 3


def test_the_clients_examples(reader):
    dispatch(["simulate", "demo", "--days", "1", "--seconds", "70", "--subjects", "12"])
    reader.serve()
    reader.follow("docs/client.md", until="BRAND rigs")
    assert reader.names["result"].embeddings.shape == (12, 205)
    replayed = np.load("day1-replay/predictions.npz")
    np.testing.assert_allclose(reader.names["offline"], replayed["predicted"], atol=1e-3)


def test_deployment(reader):
    reader.follow("docs/deployment.md", until="Containers")
    _, calibration, _, imported, _, metrics = reader.answers
    assert json.loads(imported)["calibration"]["r2_after"] == json.loads(calibration)["r2_after"] > 0.5
    assert 'cortexserve_sessions{decoder="linear"} 2' in metrics
