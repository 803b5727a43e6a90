import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import r2_score

from app.commands import replay_run
from cortexserve import Client
from cortexserve.client import Session
from cortexserve.recording import write_recording
from cortexserve.wire.decoding import Window
from tests.support.client import KEY, calibrated, in_thread, shared_service
from tests.support.decoders import BIN_SIZE_S, calibrate, day, decode, tiny_checkpoint, tiny_decoder
from tests.support.service import free_port


@pytest.fixture
def replay(run, monkeypatch):
    monkeypatch.setenv("CORTEXSERVE_URL", shared_service().url)
    monkeypatch.setenv("CORTEXSERVE_API_KEY", KEY)
    write_recording(Path("day.npz"), replace(day(), mask=np.arange(len(day())) % 7 > 0))
    return lambda *flags: run("replay", "day.npz", *flags)


def test_feedback_is_scored_before_it_is_learned_from(replay):
    summary = json.loads(replay("--feedback", "--json").out)
    assert summary["feedback"]["r2_live"] == pytest.approx(summary["r2"], abs=1e-5)
    assert summary["feedback"]["learned_bins"] >= 400


def test_its_session_can_be_named_but_not_as_a_rigs(replay, monkeypatch):
    names, step = set(), Session.step
    monkeypatch.setattr(
        Session, "step", lambda session, counts: names.add(session.id) or step(session, counts)
    )
    replay("--session", "watched", "--seconds", 1)
    with Client() as client:
        rig = calibrated(client.session("in-use"))
        assert "in-use exists" in replay("--session", "in-use").err
        assert names == {"watched"} and rig.info()["calibrated"]


def test_it_scores_only_unseen_unmasked_bins_and_leaves_no_trace(replay):
    with Client() as client:
        own = calibrated(client.session("day"))
        before = own.info()["calibrated_at"]
        summary = json.loads(replay("--json").out)
        assert own.info()["calibrated_at"] == before and own.info()["next"] == 0
        assert not [one for one in client.sessions() if one["session_id"].startswith("replay")]

    mask, decoder = np.arange(len(day())) % 7 > 0, tiny_decoder("linear")
    start = Window(day().spikes[:1200], day().emg[:1200], mask[:1200])
    truth = decode(decoder, calibrate(decoder, [start], bin_size_s=BIN_SIZE_S)[0], day().spikes[1200:])
    saved = np.load("day-replay/predictions.npz")
    np.testing.assert_allclose(saved["predicted"], truth, atol=1e-3)
    assert saved["bin"].tolist() == list(range(1200, 1800)) and summary["scored_bins"] == mask[1200:].sum()
    scored = day().emg[1200:][mask[1200:]], truth[mask[1200:]]
    assert summary["r2"] == pytest.approx(r2_score(*scored, multioutput="variance_weighted"), abs=1e-4)
    assert json.loads(Path("day-replay/summary.json").read_text()) == summary
    assert Path("day-replay/emg.png").read_bytes().startswith(b"\x89PNG")

    assert "--overwrite" in replay("--out", "day-replay").err
    assert "day-replay-2" in replay("--seconds", 1).out
    assert json.loads(Path("day-replay/summary.json").read_text()) == summary


def test_real_time_keeps_the_recordings_pace_and_ctrl_c_keeps_the_results(replay, monkeypatch):
    clock, sent, step = SimpleNamespace(now=0.0), [], Session.step

    def slow_step(session, counts):
        if len(sent) == 6:
            raise KeyboardInterrupt
        sent.append(clock.now)
        clock.now += 0.12 if len(sent) == 2 else 0.001
        return step(session, counts)

    def sleep(seconds):
        clock.now += seconds

    monkeypatch.setattr(replay_run, "time", SimpleNamespace(perf_counter=lambda: clock.now, sleep=sleep))
    monkeypatch.setattr(Session, "step", slow_step)
    summary = json.loads(replay("--real-time", "--json").out)
    assert sent == pytest.approx([0, 0.05, 0.17, 0.171, 0.2, 0.25])
    assert (summary["bins"], summary["late_bins"], summary["interrupted"]) == (6, 2, True)


def test_refusals_say_what_to_do(replay):
    assert "cortexserve serve" in replay("--url", f"127.0.0.1:{free_port()}").err
    assert "Lower --calibration-s" in replay("--calibration-s", 90).err
    assert "at least 400 bins" in replay("--calibration-s", 5).err
    assert "leave out --no-labels" in replay("--no-labels").err
    assert [path.name for path in Path().iterdir()] == ["day.npz"]


def test_a_checkpoints_muscles_are_scored_by_name(run, tmp_path):
    names = ("MUSCLE2", "muscle0")
    write_recording(Path("day.npz"), replace(day(), emg=day().emg[:, [2, 0]], muscles=names))
    with in_thread(tmp_path, free_port(), decoder=tiny_checkpoint(tmp_path / "model", "stream")) as url:
        result = run("replay", "day.npz", "--url", url, "--no-labels", "--seconds", 5, "--json")
    scores, predicted = (
        json.loads(result.out)["r2_per_muscle"],
        np.load("day-replay/predictions.npz")["predicted"],
    )
    assert scores["muscle1"] is None
    assert scores["muscle2"] == pytest.approx(r2_score(day().emg[1200:1300, 2], predicted[:, 2]), rel=1e-4)


def test_a_recording_without_emg_is_decoded_but_not_scored(replay, tmp_path):
    np.savez("day.npz", spikes=day().spikes, bin_size_s=BIN_SIZE_S)
    assert "no EMG to calibrate on. Pass --no-labels" in replay().err
    with in_thread(tmp_path, free_port(), decoder=tiny_checkpoint(tmp_path / "model", "stream")) as url:
        summary = json.loads(replay("--no-labels", "--seconds", 2, "--url", url, "--json").out)
    decoder = tiny_decoder("stream")
    truth = decode(decoder, calibrate(decoder, [Window(day().spikes[:1200])])[0], day().spikes[1200:1240])
    np.testing.assert_allclose(np.load("day-replay/predictions.npz")["predicted"], truth, atol=1e-5)
    assert summary["r2"] is None and summary["scored_bins"] == 0
