import json
import math
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cortexserve.errors import CheckpointError, InputError, TrainingError
from cortexserve.recording import write_recording
from cortexserve.wire.decoding import Window
from models.checkpoints import load_checkpoint
from models.emg.decoders.loading import load_decoder
from models.emg.scores import r2
from tests.support.decoders import CPU, TINY, calibrate, day, decode, pretrain_arguments, tiny_checkpoint
from tests.support.service import ROOT
from training import pretrain
from training.core.step import Schedule, Stepper
from training.emg.data import EmgData
from training.emg.objectives import info_nce
from training.emg.recipes import plan_card


@pytest.mark.parametrize(("kind", "steps", "floor"), [("stream", 200, 0.6), ("cortexfm", 300, 0.4)])
def test_the_default_recipe_decodes_unseen_bins_with_no_emg(tmp_path, kind, steps, floor):
    pretrain.main(pretrain_arguments(tmp_path, kind, steps))
    decoder, recording = load_decoder(tmp_path / "out", CPU), day(0)
    calibration, _ = calibrate(decoder, [Window(recording.spikes[:1440])])
    assert r2(recording.emg[1440:], decode(decoder, calibration, recording.spikes)[1440:]) > floor
    logs = EventAccumulator(str(tmp_path / "out" / "logs")).Reload()
    best = max(event.value for event in logs.Scalars("validation/r2"))
    assert load_checkpoint(tmp_path / "out").metrics["validation_r2"] == pytest.approx(best, abs=1e-6)
    assert not (tmp_path / "out" / "resume.pt").exists()


def test_the_held_out_end_has_no_effect_on_the_weights(tmp_path):
    arguments = pretrain_arguments(tmp_path, "stream", 10)
    pretrain.main([*arguments, "--device", "cpu"])
    spikes, emg = day(0).spikes.copy(), day(0).emg.copy()
    spikes[1440:], emg[1440:] = 9, 99
    write_recording(tmp_path / "data" / "day0.npz", replace(day(0), spikes=spikes, emg=emg), overwrite=True)
    pretrain.main([*arguments, "--device", "cpu", "--out", str(tmp_path / "again")])
    assert load_checkpoint(tmp_path / "again").fingerprint == load_checkpoint(tmp_path / "out").fingerprint


def test_training_windows_avoid_validation_bins_and_the_joins_between_days():
    training, validation = EmgData([day(0), day(1)], "standard").window_ends(30)
    covered = (training[:, None] - np.arange(30)).ravel()
    assert not np.isin(validation, covered).any()
    assert ((training - 29) // len(day(0)) == training // len(day(0))).all()


def test_the_cards_recipe_has_the_cards_settings_and_losses():
    data = EmgData([day(0)], "none")
    settings = plan_card(data, {}, 0, CPU).settings
    card = {"learning_rate": 3e-4, "weight_decay": 0.01, "warmup_steps": 500, "batch_size": 8, "window": 64}
    card |= {"spike_mask": 0.5, "emg_mask": 0.5, "temperature": 0.1, "gradient_clip": 1.0, "dropout": 0.1}
    assert card.items() <= settings.items()

    objective = plan_card(data, vars(TINY["cortexfm"]), 0, CPU).job.objective.eval()
    bins = torch.arange(64 * 8).reshape(64, 8)
    torch.manual_seed(0)
    losses = objective(bins)
    torch.manual_seed(0)
    inputs, emg = objective.masked(bins)
    assert 0.4 < (inputs == 0).all(-1).float().mean() < 0.6
    assert 0.4 < (emg == 0).float().mean() < 0.6
    spike_states, emg_states = objective.network(inputs, emg)
    log_rate = objective.network.spike_head(spike_states).detach().numpy()
    poisson = (np.exp(log_rate) - day(0).spikes[bins] * log_rate).mean()
    squares = (
        (objective.network.emg_head(emg_states)[..., 0].detach().numpy() - day(0).emg[bins]) ** 2
    ).mean()
    assert losses["loss"].item() == pytest.approx(
        poisson + squares + 0.5 * losses["contrastive"].item(), 1e-5
    )


def test_info_nce_follows_the_formula_in_float32_under_autocast():
    queries, keys = torch.randn(2, 6, 16, generator=torch.Generator().manual_seed(0))
    units = [(part / part.norm(dim=1, keepdim=True)).double().numpy() for part in (queries, keys)]
    logits = units[0] @ units[1].T / 0.1
    expected = -(np.trace(log_softmax(logits, 0)) + np.trace(log_softmax(logits, 1))) / 12
    with torch.autocast("cpu", torch.bfloat16):
        assert info_nce(queries, keys, 0.1).item() == pytest.approx(expected, 1e-5)


def test_the_rate_warms_up_and_then_follows_a_cosine():
    factors = [Schedule(1100, 8, 100, 0.0).rate_factor(step) for step in (0, 49, 100, 350, 600, 1099)]
    assert factors == pytest.approx([0.01, 0.5, 1, (1 + math.sqrt(0.5)) / 2, 0.5, 0], abs=1e-5)


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    arguments = [*pretrain_arguments(tmp_path, "stream", 300, save_every_s=0.0), "--device", "cpu"]
    command = [sys.executable, "-m", "training.pretrain", *arguments]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as process:
        while not (tmp_path / "out" / "config.json").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert load_checkpoint(tmp_path / "out").metrics["step"] < 300
    with pytest.raises(TrainingError, match="add --resume"):
        pretrain.main(arguments)
    with pytest.raises(TrainingError, match="another seed"):
        pretrain.main([*arguments, "--resume", "--seed", "1"])
    pretrain.main([*arguments, "--resume"])
    pretrain.main([*arguments, "--out", str(tmp_path / "whole")])
    assert load_checkpoint(tmp_path / "out").fingerprint == load_checkpoint(tmp_path / "whole").fingerprint


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_best_weights(tmp_path, monkeypatch):
    take_step = Stepper.__call__

    def spoiled(self, step, batch):
        if step == 65:
            self.weights[0].data.fill_(torch.nan)
        return take_step(self, step, batch)

    monkeypatch.setattr(Stepper, "__call__", spoiled)
    with pytest.raises(TrainingError, match="no longer finite"):
        pretrain.main(pretrain_arguments(tmp_path, "stream", 100))
    assert load_checkpoint(tmp_path / "out").metrics["step"] == 60


def test_a_finished_checkpoint_is_never_overwritten(tmp_path):
    tiny_checkpoint(tmp_path / "out", "stream")
    with pytest.raises(TrainingError, match="already holds"):
        pretrain.main([*pretrain_arguments(tmp_path, "stream", 5), "--resume"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"widht": 3}, "no setting 'widht'"),
        ({"width": "3"}, "type int"),
        ({"window": 5000}, "too few labelled bins"),
        ({"unit_dropout": 1.5}, "under 1"),
    ],
)
def test_bad_settings_are_named(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        pretrain.main(pretrain_arguments(tmp_path, "stream", 5, **settings))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"units": 5}, "do not fit"),
        ({"model": "tangent"}, "not a decoder"),
        ({"format_version": 2}, "Upgrade"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, change, message):
    tiny_checkpoint(tmp_path, "stream")
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(CheckpointError, match=message):
        load_decoder(tmp_path, CPU)


def test_training_from_npz_loads_no_web_or_optional_packages(tmp_path):
    script = (
        "import sys; from training import pretrain; pretrain.main(sys.argv[1:]); "
        "assert not {'fastapi', 'pydantic', 'pynwb', 'zarr', 'nilearn', 'sqlalchemy'} & set(sys.modules)"
    )
    arguments = [*pretrain_arguments(tmp_path, "cortexfm", 2), "--recipe", "card"]
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=ROOT, check=True)
    assert load_checkpoint(tmp_path / "out").config["scaling"] == "none"
