import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from falcon_challenge.config import FalconConfig, FalconTask
from falcon_challenge.evaluator import DATASET_HELDINOUT_MAP

from cortexserve.errors import CheckpointError, ConflictError, InputError
from cortexserve.recording import read_recording, write_recording
from cortexserve.simulate.falcon import (
    HELD_IN_DATES,
    HELD_OUT_DATES,
    falcon_day,
    write_dandiset,
    write_falcon_nwb,
)
from cortexserve.wire.decoding import Window
from models.emg.decoders.linear import LinearDecoder
from models.emg.decoders.loading import load_decoder
from models.emg.scores import r2
from tests.support.decoders import calibrate, decode
from tests.support.evaluation import CPU, quick_model
from training import pretrain
from training.evaluate import command as evaluate
from training.falcon import CortexFMFalconDecoder
from training.falcon import command as falcon
from training.falcon.bundle import M1_DAYS, day_of, write_bundle
from training.falcon.decoder import run_evaluator

SECONDS, BINS = 26.0, 1300
DATES = HELD_IN_DATES + HELD_OUT_DATES
ROOT = Path(__file__).parents[2]


def unseen(date):
    """What follows the calibration, of another length each day so that batches are padded."""
    return falcon_day(date, SECONDS + 10)[BINS : BINS + 400 + 10 * DATES.index(date)]


@pytest.fixture(scope="module")
def dandiset(tmp_path_factory):
    root = tmp_path_factory.mktemp("falcon") / "000941"
    write_dandiset(root.parent, calibration_s=SECONDS, minival_s=4, held_out_s=SECONDS)
    for date in DATES:
        split = "in" if date in HELD_IN_DATES else "out"
        write_falcon_nwb(root / "eval" / f"L_{date}_held_{split}_eval.nwb", unseen(date))
    return root


@pytest.fixture(scope="module")
def bundle(dandiset):
    """Of a `stream` whose muscles are not in FALCON's order."""
    days = [falcon_day(date, SECONDS) for date in HELD_IN_DATES]
    days = [replace(day, emg=day.emg[:, ::-1], muscles=day.muscles[::-1]) for day in days]
    checkpoint, out = dandiset.parent / "stream", dandiset.parent / "bundle"
    quick_model("stream", days, 60).save(checkpoint, {}, "")
    falcon.main(["bundle", "--decoder", str(checkpoint), "--data", str(dandiset), "--out", str(out)])
    shutil.rmtree(checkpoint)
    return out


@pytest.fixture
def one_day(tmp_path):
    """A prepared calibration file."""
    path = tmp_path / "sub-MonkeyL-held-out-calib_ses-20121004_behavior+ecephys.npz"
    write_recording(path, falcon_day("20121004", SECONDS))
    return path


def our_r2(bundle, date, recording):
    decoder, day = load_decoder(bundle / "decoder", CPU), falcon_day(date, SECONDS)
    window = Window(day.spikes) if date in HELD_IN_DATES else Window(day.spikes, day.emg, day.mask)
    calibration, _ = calibrate(decoder, [window], muscles=day.muscles)
    emg = decode(decoder, calibration, recording.spikes)[:, ::-1]
    return r2(recording.emg[recording.mask], emg[recording.mask])


def test_falcons_test_phase_gives_our_r2(bundle, dandiset):
    metrics = run_evaluator(CortexFMFalconDecoder(bundle, batch_size=3), dandiset.parent, "test")
    for group, dates in {"Held In": HELD_IN_DATES, "Held Out": HELD_OUT_DATES}.items():
        ours = [our_r2(bundle, date, unseen(date)) for date in dates]
        assert metrics[f"{group} R2 Mean"] == pytest.approx(np.mean(ours), abs=1e-5)
        assert metrics[f"{group} R2 Std."] == pytest.approx(np.std(ours), abs=1e-5)
        assert np.mean(ours) > 0.2


@pytest.mark.posix
def test_the_images_start_command_scores_minival(bundle, dandiset, tmp_path):
    dockerfile = (ROOT / "docker/falcon.Dockerfile").read_text()
    environment = os.environ | dict(re.findall(r"^ENV (\w+)=(.*)", dockerfile, re.MULTILINE))
    environment |= {"BUNDLE_PATH": str(bundle), "EVAL_DATA_PATH": str(dandiset.parent)}
    environment |= {"EVALUATION_LOC": "local", "PHASE": "minival", "PYTHONPATH": str(ROOT)}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    start = json.loads(dockerfile.split("\nCMD ")[1])
    done = subprocess.run(start, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ours = [our_r2(bundle, date, falcon_day(date, 4)) for date in HELD_IN_DATES]
    assert json.loads(done.stdout)["Held In R2 Mean"] == pytest.approx(np.mean(ours), abs=1e-5)
    assert "in-sample" in done.stderr and not list(tmp_path.iterdir())


def test_a_remote_run_leaves_its_predictions_for_evalai(bundle, dandiset, tmp_path, monkeypatch):
    decoder = CortexFMFalconDecoder(bundle)
    monkeypatch.delenv("PREDICTION_PATH", raising=False)
    with pytest.raises(InputError, match="PREDICTION_PATH"):
        run_evaluator(decoder, dandiset, "minival", remote=True)
    monkeypatch.setenv("PREDICTION_PATH", str(tmp_path / "submission.csv"))
    monkeypatch.setattr("falcon_challenge.evaluator.sleep", lambda seconds: None)
    assert run_evaluator(decoder, dandiset, "minival", remote=True) == {}
    predictions = pickle.loads((tmp_path / "submission.csv").read_bytes())["m1"]
    day = read_recording(next(dandiset.glob("*minival/*20120926*")))
    theirs = r2(day.emg[day.mask], predictions["20120926"][day.mask])
    assert theirs == pytest.approx(our_r2(bundle, "20120926", day), abs=1e-5)


def test_only_days_without_training_are_fitted_to_emg(bundle):
    days = json.loads((bundle / "bundle.json").read_bytes())["days"]
    assert {date: day["bins"] for date, day in days.items()} == {
        date: BINS if date in HELD_IN_DATES else BINS * 4 // 5 for date in DATES
    }
    assert [date for date, day in days.items() if day["cross_validated_r2"]] == list(HELD_OUT_DATES)


@pytest.mark.parametrize("kind", ["linear", "cortexfm"])
def test_every_decoder_steps_as_it_decodes_whole(kind, one_day, tmp_path, caplog):
    day, rest = falcon_day("20121004", SECONDS), unseen("20121004").spikes[:20]
    source, decoder = kind, LinearDecoder()
    if kind == "cortexfm":
        source = str(tmp_path / kind)
        quick_model(kind, [day], 2).save(Path(source), {}, "")
        decoder = load_decoder(source, CPU)
    write_bundle(source, [one_day], tmp_path / "bundle", CPU)
    assert "No calibration file for 20120924" in caplog.text
    calibration, _ = calibrate(decoder, [Window(day.spikes, day.emg, day.mask)], bin_size_s=0.02)
    stepped = CortexFMFalconDecoder(tmp_path / "bundle", device="cpu")
    for _ in range(2):  # a reset forgets the last run
        stepped.reset([Path("L_20121004_held_out_eval.nwb"), "20121004"])
        emg = np.array([stepped.predict(pair) for pair in zip(rest, rest[::-1], strict=True)])
        np.testing.assert_allclose(emg[:, 0], decode(decoder, calibration, rest), atol=1e-4)
        np.testing.assert_allclose(emg[:, 1], decode(decoder, calibration, rest[::-1]), atol=1e-4)


def test_an_unknown_day_is_an_error(bundle):
    decoder = CortexFMFalconDecoder(bundle)
    decoder.reset(["20120924"])
    with pytest.raises(InputError, match="no calibration for 20121111"):
        decoder.reset([Path("L_20121111_held_out_eval.nwb")])
    with pytest.raises(InputError, match="Call reset"):
        decoder.predict(np.zeros((1, 64), np.uint8))
    with pytest.raises(InputError, match="holds no date"):
        decoder.reset([""])
    with pytest.raises(InputError, match=r"FalconTask\.m1"):
        CortexFMFalconDecoder(bundle, FalconConfig())


def test_days_are_named_as_falcon_names_them(dandiset):
    assert [list(days) for days in M1_DAYS.values()] == list(DATASET_HELDINOUT_MAP["m1"].values())
    config = FalconConfig(task=FalconTask.m1)
    assert all(day_of(file) == config.hash_dataset(file) for file in dandiset.rglob("*.nwb"))


def test_a_phase_with_missing_files_is_refused_before_decoding(bundle, tmp_path):
    decoder = CortexFMFalconDecoder(bundle)
    with pytest.raises(InputError, match="Only EvalAI has the test files"):
        run_evaluator(decoder, tmp_path, "test")
    (tmp_path / "minival").mkdir()
    (tmp_path / "minival/L_20120924_held_in_minival.nwb").touch()
    with pytest.raises(InputError, match="needs 20120924, 20120926"):
        run_evaluator(decoder, tmp_path, "minival")


def test_bad_bundling_writes_nothing(dandiset, one_day, tmp_path):
    out, day = tmp_path / "bundle", falcon_day("20121004", SECONDS)
    with pytest.raises(InputError, match="no file with held-in-calib"):
        write_bundle("linear", [dandiset / "eval", *dandiset.glob("*minival")], out, CPU)
    with pytest.raises(InputError, match=r"Cannot calibrate 20121004.*needs emg"):
        write_bundle("linear", [one_day], out, CPU, labels="none")
    write_recording(one_day, replace(day, spikes=day.spikes[:, :60], unit_ids=None), overwrite=True)
    with pytest.raises(InputError, match="has 64 units"):
        write_bundle("linear", [one_day], out, CPU)
    noise = np.random.default_rng(0).random(day.emg.shape, np.float32)
    write_recording(one_day, replace(day, emg=noise), overwrite=True)
    with pytest.raises(InputError, match="rest or noise"):
        write_bundle("linear", [one_day], out, CPU)
    assert list(tmp_path.iterdir()) == [one_day]


def test_a_damaged_bundle_is_refused(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    quick_model("stream", [falcon_day("20120924", SECONDS)], 1).save(copy / "decoder", {}, "")
    with pytest.raises(ConflictError, match="other weights"):
        CortexFMFalconDecoder(copy)
    (copy / "calibrations/20121024.safetensors").unlink()
    with pytest.raises(CheckpointError, match="not a whole bundle"):
        CortexFMFalconDecoder(copy)


def test_the_whole_dandiset_can_be_trained_on_and_scored(dandiset, tmp_path, monkeypatch):
    monkeypatch.setattr("training.evaluate.plots.write_plots", lambda *arguments: None)
    splits, checkpoint = [str(folder) for folder in dandiset.glob("sub-*")], str(tmp_path / "stream")
    common = ["--data", *splits, "--device", "cpu"]
    pretrain.main(
        [*common, "--model", "stream", "--steps", "2", "--config", '{"window": 8}', "--out", checkpoint]
    )
    options = ["--methods", "affine", "--calibration-seconds", "12", "--out", str(tmp_path / "scores")]
    report = evaluate.main([*common, "--decoder", checkpoint, *options])
    starts = {day_of(name): day["first_scored_bin"] for name, day in report["recordings"].items()}
    assert starts == dict.fromkeys(HELD_IN_DATES, BINS * 4 // 5) | dict.fromkeys(HELD_OUT_DATES, 600)
    assert ["minival" in name for name in report["skipped"]] == [True] * 4
