from dataclasses import replace

import numpy as np
import pytest
import torch

from cortexserve.errors import InputError
from cortexserve.recording import read_recording, write_recording
from models.emg.decoders.loading import load_model
from models.emg.decoders.stream import _Smooth, drop
from models.emg.scores import r2
from tests.support.decoders import CPU, TINY, day, pretrain_arguments
from tests.support.evaluation import held_out_r2
from training import pretrain
from training.emg.data import EmgData, training_parts
from training.emg.forecast import duration
from training.emg.recipes import plan_stream


def test_an_outage_is_in_no_window_and_no_statistic():
    outage = (np.arange(len(day())) >= 700) & (np.arange(len(day())) < 1000)
    lost = replace(day(), spikes=day().spikes * ~outage[:, None], outage=outage, mask=day().mask & ~outage)
    data = EmgData([lost], "standard")
    for ends in data.window_ends(30):
        assert not outage[ends[:, None] - np.arange(30)].any()
    assert data.statistics.rate == pytest.approx(day().spikes[~outage].mean(axis=0), rel=0.02)
    assert data.inputs[~outage].mean(0).abs().max() < 0.02


def test_a_repeated_start_and_a_day_without_emg_are_left_out(caplog):
    blank = replace(day(1), name="blank", emg=day(1).emg * np.nan)
    parts = training_parts([replace(day()[:900], name="cut"), replace(day(), name="whole"), blank], 0.2)
    assert [(part.name, len(part)) for part in parts] == [("whole", 1440)]
    assert "cut repeats the start of whole" in caplog.text and "blank has no EMG" in caplog.text
    with pytest.raises(InputError, match="no unmasked EMG"):
        training_parts([blank], 0.2)


def test_days_with_different_muscles_train_together(tmp_path):
    arguments = pretrain_arguments(tmp_path, "stream", 150)
    for number, kept in enumerate([[0, 1], [2, 1]]):
        own = replace(day(number), emg=day(number).emg[:, kept], muscles=[day().muscles[m] for m in kept])
        write_recording(tmp_path / "data" / f"day{number}.npz", own, overwrite=True)
    pretrain.main(arguments)
    model = load_model(tmp_path / "out")
    assert model.layout.muscles == day().muscles
    assert held_out_r2(model, day(0))[2] > 0.6  # learnt on the other day alone


@pytest.mark.parametrize("gain", [1e-5, 300])
def test_a_day_in_other_units_is_rescaled_to_the_rest(gain, caplog):
    other = replace(day(2), name="volts", emg=day(2).emg * np.float32([gain, 2 * gain, gain]))
    data, plain = (EmgData([last, day(0), day(1)], "standard") for last in (other, day(2)))
    assert r2(plain.emg.numpy(), data.emg.numpy()) > 0.97
    assert caplog.text.count("rescaled") == 1 and "outputs of volts" in caplog.text


def test_a_force_beside_muscles_does_not_drown_them():
    force = replace(day(), emg=day().emg * np.float32([1, 1, -500]))
    assert EmgData([force], "standard").emg.std(0).numpy() == pytest.approx(1, abs=0.5)


def test_validation_scores_its_bins_as_decoding_the_whole_day_would():
    data = EmgData([day()], "standard")
    plan = plan_stream(data, vars(TINY["stream"]), 0, CPU)
    with torch.no_grad():
        whole = plan.network.eval()(data.inputs[None])[1][0]
        expected = r2(data.emg[data.validation].numpy(), whole[data.validation].numpy())
        assert plan.job.validate()["r2"] == pytest.approx(expected, abs=1e-3)


def test_the_smoothings_gradient_is_the_numerical_one():
    torch.manual_seed(0)
    drive, rate = torch.randn(7, 2, 3).double(), torch.tensor([0.01, 0.4, 0.99]).double()
    assert torch.autograd.gradcheck(_Smooth.apply, (drive.requires_grad_(), rate.requires_grad_()))


@pytest.mark.parametrize("share", [0.0, 0.1, 0.5])
def test_dropout_loses_its_share_at_every_place_and_keeps_the_mean(share):
    torch.manual_seed(0)
    dropped = drop(torch.ones(20_001, 8), share)
    assert (dropped == 0).float().mean(0).numpy() == pytest.approx(share, abs=0.015)
    assert dropped.mean().item() == pytest.approx(1, abs=0.01)


def test_cortexfm_on_a_cpu_says_how_long_it_will_take_before_any_step(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("training.emg.forecast.step_seconds", lambda run: 0.9)
    monkeypatch.setattr("training.emg.recipes.train", lambda *arguments, **more: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pretrain.main([*pretrain_arguments(tmp_path, "cortexfm", 20_000, teacher_steps=1), "--device", "cpu"])
    assert "about 10 hours. --model stream" in caplog.text  # two layers of 0.9 s, 20,000 times
    assert [duration(s) for s in (0.1, 100, 150, 3 * 86_400)] == [
        "2 seconds",
        "100 seconds",
        "2 minutes",
        "3 days",
    ]


def test_a_real_signed_force_trains_like_emg(real_data, tmp_path):
    force = np.load(real_data / "lab/forces.npz")["spike_20120821"]
    recording = replace(
        read_recording(real_data / "miller/spike_20120821.npz"), emg=force, muscles=("x", "y")
    )
    write_recording(tmp_path / "force.npz", recording)
    paths = ["--data", str(tmp_path / "force.npz"), "--out", str(tmp_path / "out")]
    pretrain.main([*paths, "--model", "stream", "--config", "small", "--steps", "100"])
    model = load_model(tmp_path / "out")
    assert min(held_out_r2(model, recording)) > 0.6
    assert (model.emg_units.low < 0).all()
