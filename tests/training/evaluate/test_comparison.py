import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_rel
from sklearn.metrics import r2_score

from cortexserve.errors import InputError
from cortexserve.recording import write_recording
from models.emg import Session, load_decoder
from tests.support.decoders import day
from tests.support.evaluation import quick_model
from training.evaluate import command
from training.evaluate.comparison import MIXED_DAYS, paired


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("training.evaluate.plots.write_plots", lambda *arguments: None)


def evaluate(folder, recordings, *more):
    for name, recording in recordings.items():
        write_recording(folder / "data" / f"{name}.npz", recording)
    paths = "--data", folder / "data", "--out", folder / "out", "--calibration-seconds", 30
    return command.main([*map(str, (*paths, *more)), "--device", "cpu"])


def score(truth, estimate):
    return pytest.approx(r2_score(truth, estimate, multioutput="variance_weighted"), abs=1e-4)


def calibrated(source, part):
    session = Session(load_decoder(source, "cpu"))
    session.calibrate(
        part.spikes, part.emg, mask=part.mask, muscles=part.muscles, bin_size_s=0.05, force=True
    )
    return session


@given(st.integers(2, 12), st.integers(0, 1000))
def test_the_interval_is_that_of_a_paired_t_test(days, seed):
    first, second = np.random.default_rng(seed).random((2, days))
    assert paired(first, second)["interval"] == pytest.approx(ttest_rel(first, second).confidence_interval())


def test_decoders_are_scored_on_the_bins_and_muscles_that_all_can_be(tmp_path, capsys):
    two = [replace(day(n), emg=day(n).emg[:, :2], muscles=day(n).muscles[:2]) for n in range(3)]
    quick_model("stream", [two[0][:1400]], 60).save(tmp_path / "stream", {}, "")
    decoders = "--decoder", tmp_path / "stream", "--decoder", "plain=linear"
    report = evaluate(tmp_path, {f"d{n}": day(n) for n in range(3)}, *decoders, "--methods", "affine")
    assert json.loads((tmp_path / "out/results.json").read_bytes()) == report
    assert json.loads((tmp_path / "out/plain/results.json").read_bytes()) == report["decoders"]["plain"]

    scores = {}
    for name, source in {"stream": tmp_path / "stream", "plain": "linear"}.items():
        scores[name] = [one["r2"]["affine"] for one in report["decoders"][name]["recordings"].values()]
        for found, one, start in zip(scores[name], two, (1400, 600, 600), strict=True):
            assert found == score(
                one.emg[start:][one.mask[start:]],
                calibrated(source, one[:600]).decode(one.spikes[start:])[one.mask[start:]],
            )
    later, mixed = report["differences"]
    assert (later["group"], later["first"], later["second"]) == ("later days", "stream", "plain")
    assert later["interval"] == pytest.approx(
        ttest_rel(*(s[1:] for s in scores.values())).confidence_interval()
    )
    assert (mixed["group"], mixed["interval"]) == (MIXED_DAYS, None)
    assert mixed["difference"] == pytest.approx(scores["stream"][0] - scores["plain"][0])
    assert "{:+.3f} to {:+.3f}".format(*later["interval"]) in capsys.readouterr().out


def test_names_come_from_the_sources_and_must_differ():
    words = ["runs/a/", "hf://lab/m@abc", "b=hf://lab/m@x=y", "linear"]
    assert list(command.named_sources(words)) == ["a", "m_abc", "b", "linear"]
    with pytest.raises(InputError, match="Two decoders are called OUT"):
        command.named_sources(["a/out", "b/OUT"])


def test_a_record_is_scored_alone_and_beside_a_decoder(tmp_path):
    live = day().emg + np.random.default_rng(0).normal(0, 0.1, day().emg.shape).astype(np.float32)
    record = {"session": replace(day(), mask=np.ones(len(live), bool), decoded=live)}
    alone = evaluate(tmp_path / "alone", record)
    assert alone["recordings"]["session"]["r2"] == {"recorded": score(day().emg, live)}
    beside = evaluate(tmp_path / "beside", record, "--decoder", "linear", "--methods", "recorded", "affine")
    scores, [row] = beside["recordings"]["session"]["r2"], beside["differences"]
    assert scores["recorded"] == score(day().emg[600:], live[600:])
    assert (row["second"], row["difference"]) == ("recorded", scores["affine"] - scores["recorded"])
    with pytest.raises(InputError, match="name what to score with --decoder"):
        evaluate(tmp_path / "neither", {"day": day()})


def test_an_outage_is_neither_calibrated_on_nor_decoded_and_a_copy_counts_once(tmp_path):
    spikes = day().spikes.copy()
    spikes[300:500] = spikes[1200:1400] = 0
    lost = replace(day(), spikes=spikes, mask=np.ones(len(spikes), bool))
    blank = replace(day(1), emg=day(1).emg[:, :0], muscles=())
    report = evaluate(
        tmp_path, {"a": lost, "b": lost, "c": blank}, "--decoder", "linear", "--methods", "affine"
    )
    [found] = report["recordings"].values()
    assert (found["first_scored_bin"], found["scored_bins"], list(report["skipped"])) == (800, 800, ["c"])
    session, rest = Session(load_decoder("linear")), np.r_[800:1200, 1400:1800]
    session.calibrate([spikes[:300], spikes[500:800]], [lost.emg[:300], lost.emg[500:800]], bin_size_s=0.05)
    assert found["r2"]["affine"] == score(lost.emg[rest], session.decode(spikes[rest]))


def test_feedback_scores_each_second_before_the_session_learns_from_it(tmp_path):
    louder = replace(day(), emg=day().emg * np.linspace(1, 2, 1800)[:, None], mask=np.ones(1800, bool))
    report = evaluate(tmp_path, {"a": louder}, "--decoder", "linear", "--methods", "affine", "feedback")
    session, decoded = calibrated("linear", louder[:600]), []
    for first in range(600, 1800, 20):
        decoded.append(session.step(louder.spikes[first : first + 20]))
        session.feedback(louder.emg[first : first + 20], learn=True)
    scores = report["recordings"]["a"]["r2"]
    assert scores["feedback"] == score(louder.emg[600:], np.concatenate(decoded))
    assert scores["feedback"] > scores["affine"] + 0.02
