import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from cortexserve.cohort import write_cohort
from cortexserve.errors import InputError, TrainingError
from cortexserve.simulate.cohorts import simulate_cohort
from models.connectome.cortex.network import CortexConfig
from models.connectome.fitting.splits import hold_out
from models.connectome.loading import load_connectome_model
from models.connectome.qc import assess
from models.connectome.tangent.fit import fit_tangent
from tests.support.connectome import logits
from training.abide import command as abide
from training.abide.cortex import Objective, fit_cortex
from training.abide.recipes import RECIPES

CPU = torch.device("cpu")
SIZES = {
    "stem": 32,
    "tokens": 2,
    "width": 64,
    "layers": 1,
    "heads": 2,
    "feedforward": 32,
    "reconstructor": 32,
}
CONFIG = json.dumps({**SIZES, "synthetic": 100, "validations": 2})


@pytest.fixture(scope="module")
def cohort():
    return simulate_cohort(120, sites=3, effect=0.2, parcels=16)


@pytest.fixture
def train(tmp_path, cohort):
    def run(*options, data=cohort, out="model"):
        write_cohort(tmp_path / "cohort.npz", data)
        abide.main(
            ["--data", str(tmp_path / "cohort.npz"), "--out", str(tmp_path / out), "--device=cpu", *options]
        )
        return load_connectome_model(str(tmp_path / out), CPU)

    return run


def test_the_card_recipe_is_the_cards():
    recipe = RECIPES["card"]
    schedule = recipe.schedule(subjects=640)
    assert (recipe.backbone_rate, recipe.head_rate, recipe.reconstruction_weight) == (5e-6, 5e-4, 0.1)
    assert (schedule.batch_size, schedule.weight_decay, schedule.gradient_clip) == (32, 1e-4, 0)
    assert (schedule.steps, schedule.warmup_steps, schedule.validate_every) == (600, 30, 20)


def test_the_loss_is_cross_entropy_of_the_labelled_plus_weighted_squared_error():
    def network(inputs):
        return None, inputs + 2, torch.tensor([0.0, 5.0, 1.0])

    losses = Objective(network, torch.zeros(3, 4), torch.tensor([1, torch.nan, 0]), 0.1)(torch.arange(3))
    assert float(losses["loss"]) == pytest.approx((np.log(2) + np.log(1 + np.e)) / 2 + 0.1 * 4)


def test_the_default_recipe_starts_at_the_teachers_projection_and_beats_the_cards(cohort):
    training, unseen = hold_out(cohort, 0.3)
    sizes, recipe = CortexConfig(edges=120, **SIZES), replace(RECIPES["teacher"], steps=1, synthetic=100)
    ours = assess(fit_cortex(training, sizes, recipe, CPU), unseen)
    cards = assess(
        fit_cortex(training, sizes, replace(RECIPES["card"], steps=40, validations=2), CPU), unseen
    )
    teachers = assess(fit_tangent(hold_out(training, 0.1)[0], width=15), unseen)
    our_error, card_error, teacher_error = (
        np.mean([r.reconstruction_mse for r in rs]) for rs in (ours, cards, teachers)
    )
    assert our_error == pytest.approx(teacher_error, 0.05) and our_error < card_error
    assert np.corrcoef(logits(ours), logits(teachers))[0, 1] > 0.95


@pytest.mark.parametrize("recipe", ["teacher", "card"])
def test_cortex_trains_and_reports_the_subjects_it_never_saw(train, tmp_path, cohort, recipe):
    model = train("--recipe", recipe, "--config", CONFIG, "--steps", "10")
    training, unseen = hold_out(cohort, 0.2)
    assert model.metrics["held_out"]["pooled"]["auc"] == pytest.approx(
        roc_auc_score(unseen.labels, logits(assess(model, unseen)))
    )
    assert sum(site["subjects"][0] for site in model.sites.values()) == 96 - 10  # less the inner split
    card, ages = (tmp_path / "model" / "README.md").read_text(), training.phenotype["age"]
    assert f"{ages.min():.1f} to {ages.max():.1f} years" in card and "not a diagnosis" in card
    assert f"{(training.phenotype['sex'] == 'F').sum()} female" in card
    with pytest.raises(TrainingError, match="already holds"):
        train()


def test_held_out_subjects_leave_no_trace_in_the_checkpoint(train, cohort):
    changed = cohort.take(slice(None))
    changed.vectors[np.isin(cohort.ids, hold_out(cohort, 0.2)[1].ids)] *= 1.1
    for options in (["--model=tangent"], ["--config", CONFIG, "--steps=2"]):
        first, second = (
            train(*options, data=d, out=options[0] + o) for d, o in ((cohort, "a"), (changed, "b"))
        )
        assert first.fingerprint == second.fingerprint
        assert first.metrics["held_out"] != second.metrics["held_out"]


def test_an_interrupted_run_resumes_to_the_same_weights(train, monkeypatch):
    options = ["--config", CONFIG, "--steps=8"]
    whole, forward, calls = train(*options, out="whole"), Objective.forward, iter(range(6))

    def interrupted(self, rows):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return forward(self, rows)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Objective, "forward", interrupted)
        train(*options)
    assert train(*options, "--resume").fingerprint == whole.fingerprint


@pytest.mark.parametrize("options", [["--model=tangent"], ["--config", CONFIG, "--steps=2"]])
def test_an_unlabelled_cohort_gives_a_model_without_a_score(train, cohort, options):
    model = train(*options, data=replace(cohort, labels=np.full(len(cohort), np.nan)))
    assert not model.scored and assess(model, cohort.take([0]))[0].asd_score is None
    assert model.metrics["held_out"]["reconstruction_r2"] > 0.5


@pytest.mark.parametrize("options", [["--model=tangent"], ["--config", CONFIG, "--steps=2"]])
def test_broken_scans_are_named_and_left_out_and_the_rest_are_known_again(train, cohort, caplog, options):
    given = cohort.take(slice(41))
    given.vectors[0] = 0.8
    model = train(*options, "--holdout=0", data=given)
    assert "Left out for constant_edges: 1 of 41 scans ('sub-0001')." in caplog.messages
    clean = train(*options, "--holdout=0", data=given.take(slice(1, None)), out="clean")
    np.testing.assert_array_equal(model.centre, clean.centre)
    known = [one.trained_on for one in assess(model, cohort.take(slice(1, 61)))]
    assert known == [True] * 40 + [False] * 20


def test_the_finished_checkpoint_is_pushed(train, monkeypatch):
    sent = []
    monkeypatch.setattr(
        "models.hub.upload", lambda folder, names, to: sent.append((to, sorted(folder.iterdir())))
    )
    train("--model=tangent", "--push-to-hub=lab/tangent")
    ((repository, files),) = sent
    assert repository == "lab/tangent"
    assert [file.name for file in files] == ["README.md", "config.json", "metrics.json", "model.safetensors"]


def test_cross_validation_reports_every_view(train, capsys):
    report = train("--model=tangent", "--cross-validate", "--holdout=0").metrics["cross_validation"]
    low, high = report["pooled"]["auc_interval"]
    assert 0.8 < low <= report["pooled"]["auc"] <= high and report["pooled"]["majority_rate"] == 0.5
    assert [fold["scans"] for fold in report["by_fold"].values()] == [24] * 5
    assert report["by_sex"]["M"]["scans"] + report["by_sex"]["F"]["scans"] == 120
    assert min(report["sites_left_out"]["with_offset"]["auc"], report["ridge_baseline"]["auc"]) > 0.8
    assert "| Sites left out, own offset | 120 |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--holdout=0.9"], "--holdout"),
        (['--config={"heads": 7}'], "multiple of heads"),
        (["--steps=0"], "--steps"),
    ],
)
def test_bad_options_are_refused(train, options, message):
    with pytest.raises(InputError, match=message):
        train(*options)


@pytest.mark.gpu
def test_cortex_trains_on_a_gpu(cohort):
    training, unseen = hold_out(cohort, 0.3)
    recipe = replace(RECIPES["teacher"], steps=30, synthetic=100)
    model = fit_cortex(training, CortexConfig(edges=120, **SIZES), recipe, torch.device("cuda"))
    assert roc_auc_score(unseen.labels, logits(assess(model, unseen))) > 0.85


@pytest.mark.parametrize(
    "options",
    [
        ["--model=tangent"],
        ["--config", CONFIG, "--steps=2"],
        ["--config", CONFIG, "--steps=2", "--recipe=card"],
    ],
)
def test_a_measure_is_learnt_in_its_own_units(train, cohort, options):
    data = replace(cohort, phenotype={"iq": 100 + 30 * cohort.labels + np.arange(120) % 3 * 10})
    model = train("--target=iq", *options, *["--cross-validate"] * (len(options) == 1), data=data)
    figures, (first,) = model.metrics["held_out"]["pooled"], assess(model, cohort.take([0]))
    assert (
        model.describe()["covariates"] == ["mean_fd"] and first.asd_score is None and 80 < first.logit < 150
    )
    assert "--recipe=card" in options or figures["mae"] < 0.6 * figures["mae_of_mean"]
