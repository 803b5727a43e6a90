from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score

from cortexserve.errors import InputError
from cortexserve.recording import write_recording
from models.emg.decoders.loading import load_model
from models.emg.scaling import standard_scaling
from tests.support.decoders import UNITS, day, tiny_checkpoint
from tests.support.evaluation import held_out_r2, quick_model, split_days
from training import pretrain
from training.emg.provenance import training_is_listed

# The first day lacks the last eight units and the last muscle.
FIRST = replace(
    day(0),
    spikes=day(0).spikes[:, :16],
    unit_ids=day(0).unit_ids[:16],
    emg=day(0).emg[:, :2],
    muscles=day(0).muscles[:2],
)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    quick_model("stream", [FIRST[:1440]], 150).save(folder, {}, "")
    return folder


def go_on(start, recording, folder, steps, *more):
    write_recording(folder / "new.npz", recording)
    paths = "--from", start, "--data", folder / "new.npz", "--out", folder / "out"
    pretrain.main([*map(str, paths), "--steps", str(steps), "--device", "cpu", *more])
    return load_model(folder / "out")


def test_new_units_and_muscles_are_learnt_and_absent_ones_are_kept(start, tmp_path):
    new = replace(
        day(1),
        spikes=day(1).spikes[:, :0:-1],
        unit_ids=day(1).unit_ids[:0:-1],
        emg=day(1).emg[:, [2, 1]] * 1000,
        muscles=("muscle2", "MUSCLE1"),
    )
    old, model = load_model(start), go_on(start, new, tmp_path, 150, "--config", '{"window": 24}')
    assert model.layout.muscles == day().muscles
    assert model.layout.unit_ids == (*FIRST.unit_ids, *day().unit_ids[:15:-1])
    assert model.statistics.rate[0] == old.statistics.rate[0]
    assert model.network.embed.weight[:, 16:].abs().mean() > 0.01
    order = [*range(16), *range(UNITS - 1, 15, -1)]
    truth = replace(day(1), spikes=day(1).spikes[:, order], emg=day(1).emg * np.float32([1, 1000, 1000]))
    assert min(held_out_r2(model, truth)[1:]) > 0.5
    inputs = torch.from_numpy(standard_scaling(model.statistics)(truth.spikes))[None]
    taught = old.network(inputs[..., :16])[1][0, :, 0].detach().numpy() * old.emg_units.scale[0]
    kept = model.network(inputs)[1][0, :, 0].detach().numpy() * model.emg_units.scale[0]
    assert r2_score(taught, kept) > 0.7

    days, _ = split_days([FIRST, replace(new, name="new")], model.layout, model.training, 30)
    assert [(one.group, one.start) for one in days] == [("training days", 1440)] * 2


def test_it_begins_where_the_checkpoint_was(start, tmp_path):
    still = '{"learning_rate": 0, "muon_rate": 0}'
    old, model = load_model(start), go_on(start, day(1), tmp_path, 1, "--config", still)
    inputs = torch.randn(2, 30, UNITS)
    torch.testing.assert_close(model.network(inputs)[1][..., :2], old.network(inputs[..., :16])[1])


def test_cortexfm_goes_on_too_and_unknown_training_stays_unknown(tmp_path):
    tiny_checkpoint(tmp_path / "start", "cortexfm")
    wider = replace(day(), emg=day().emg[:, [0, 1, 2, 0]], muscles=(*day().muscles, "more"))
    old, model = load_model(tmp_path / "start"), go_on(tmp_path / "start", wider, tmp_path, 2)
    before, after = (one.network.emg_tokenizer.muscles for one in (old, model))
    assert len(after) == 4 and 0 < (after[:3] - before).abs().max() < 0.01
    assert not training_is_listed(model.training)


@pytest.mark.parametrize(
    ("recording", "more", "message"),
    [
        (day(1), ["--model", "cortexfm"], "goes on with stream"),
        (day(1), ["--config", "small"], "leave width, hidden, layers out"),
        (replace(day(1), bin_size_s=0.02), [], "bins of 0.02 s, not 0.05"),
        (replace(day(1), unit_ids=None), [], "does not fit the checkpoint of --from"),
    ],
)
def test_what_cannot_go_on_is_named(start, tmp_path, recording, more, message):
    with pytest.raises(InputError, match=message):
        go_on(start, recording, tmp_path, 1, *more)
