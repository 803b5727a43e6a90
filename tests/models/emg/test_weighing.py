"""New bins against the calibration in force. benchmarks/calibration.py does the same on real days."""

import time
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from cortexserve.errors import ConflictError, InputError
from cortexserve.wire.decoding import Window
from models.emg import Session, load_decoder
from models.emg.calibration.adapter import Windows, match_units
from models.emg.calibration.bins import arrange_bins
from models.emg.calibration.matching import Rig
from models.emg.calibration.updating import add_bins, summarise
from models.emg.decoder import Layout, Readout, Trace
from models.emg.scores import r2
from tests.support.decoders import BIN_SIZE_S, UNITS, day, tiny_decoder

DAY = day(0, 210.0)
FIRST, NEW, REST = DAY[:2400], DAY[2400:3600], DAY[3600:]
QUIET = DAY.emg.sum(axis=1) < np.quantile(DAY.emg.sum(axis=1), 0.25)


@cache
def _good():
    session = Session(load_decoder("linear"))
    session.calibrate(FIRST.spikes, FIRST.emg, bin_size_s=BIN_SIZE_S, muscles=DAY.muscles)
    return session


def good():
    return Session(_good().decoder, _good().fit)


def output(session, spikes=REST.spikes):
    session.reset()
    return session.decode(spikes)


@pytest.mark.parametrize(
    ("code", "spikes", "emg"),
    [
        ("emg_misaligned", NEW.spikes, np.roll(NEW.emg, 16, axis=0)),
        ("emg_misaligned", NEW.spikes, np.roll(NEW.emg, -16, axis=0)),
        ("emg_unrelated", NEW.spikes, np.random.default_rng(0).permutation(NEW.emg)),
        ("emg_unrelated", NEW.spikes, np.random.default_rng(0).permutation(NEW.emg) * [1, np.nan, np.nan]),
        ("emg_unit_changed", NEW.spikes, NEW.emg * [np.nan, 1e-4, 1e-4]),
        ("too_little_movement", DAY.spikes[QUIET], DAY.emg[QUIET]),
        ("array_silent", NEW.spikes * (np.arange(UNITS) < 5), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_careless_calibration_is_turned_down_with_its_cause(code, spikes, emg):
    session = good()
    with pytest.raises(InputError, match="not applied") as caught:
        session.calibrate(spikes, emg)
    assert (caught.value.fields["action"], caught.value.fields["problems"][0]["code"]) == ("kept", code)
    assert session.fit is _good().fit


@pytest.mark.parametrize("value", [0, 9])
def test_a_stuck_channel_keeps_its_readout(value):
    session = good()
    report = session.calibrate(NEW.spikes, np.where([False, True, False], value, NEW.emg))
    assert [(each.code, each.muscles) for each in report.problems] == [
        ("emg_channel_faulty", DAY.muscles[1:2])
    ]
    np.testing.assert_allclose(output(session)[:, 1], output(good())[:, 1], atol=1e-5)


def test_a_missing_muscle_comes_in_the_unit_of_the_others():
    decoder, plain, volts = tiny_decoder("stream"), np.array([np.nan, 1, 1]), np.array([np.nan, 1e-5, 1e-5])
    sizes = []
    for unit in (plain, volts):
        session = Session(decoder)
        session.calibrate(NEW.spikes[:400], NEW.emg[:400] * unit, force=True)
        sizes.append(np.abs(output(session)).mean(axis=0))
    assert 0.1 < (sizes[1] / sizes[0])[0] / 1e-5 < 10


@pytest.mark.parametrize("bins", [25, 400])
def test_a_top_up_is_added_and_can_be_tried_and_undone(bins):
    session, before = good(), output(good())
    trial = session.calibrate(NEW.spikes[:bins], NEW.emg[:bins], dry_run=True)
    assert (trial.action, trial.applied, len(session.calibrations())) == ("added", False, 1)
    assert trial.r2_current == pytest.approx(r2(NEW.emg[:bins], output(good(), NEW.spikes[:bins])), abs=1e-5)
    assert session.calibrate(NEW.spikes[:bins], NEW.emg[:bins]) == replace(trial, applied=True, dry_run=False)
    assert 0 != r2(REST.emg, output(session)) - r2(REST.emg, before) > -0.01
    assert [entry.action for entry in session.calibrations()] == ["added", "replaced"]
    session.undo()
    np.testing.assert_array_equal(output(session), before)
    with pytest.raises(ConflictError, match="no earlier"):
        session.undo()


def test_after_a_change_in_the_array_the_new_calibration_wins():
    session = good()
    assert session.calibrate(np.roll(NEW.spikes, 1, axis=1), NEW.emg).action == "replaced"
    assert r2(REST.emg, output(session, np.roll(REST.spikes, 1, axis=1))) > 0.6


def test_adding_bins_equals_one_ridge_on_them_all():
    random = np.random.default_rng(0)
    features = random.normal(1, 2, (300, 6)) + np.linspace(0, 2, 300)[:, None]
    emg = features @ random.normal(size=(6, 3)) + random.normal(size=(300, 3))
    early, whole, ones = Ridge(50).fit(features[:200], emg[:200]), Ridge(50).fit(features, emg), np.ones(3)
    readout = Readout(0 * ones, early.coef_.T, early.intercept_, -99 * ones, 99 * ones)
    old = replace(
        _good().fit.calibration, readout=readout, evidence=summarise(features[:200], emg[:200], 50, ones)
    )
    added = add_bins(old, features[200:], 0 * emg[200:], emg[200:], follow=False).readout
    np.testing.assert_allclose(added(features, 0 * emg), whole.predict(features), atol=1e-4)


def test_the_wiring_and_the_order_of_muscles_are_remembered():
    session, order = Session(load_decoder("linear")), np.random.default_rng(0).permutation(UNITS)
    session.calibrate(
        FIRST.spikes, FIRST.emg, bin_size_s=BIN_SIZE_S, muscles=DAY.muscles, unit_ids=range(UNITS)
    )
    session.calibrate(NEW.spikes[:600, order], NEW.emg[:600, ::-1], muscles=DAY.muscles[::-1], unit_ids=order)
    session.calibrate(NEW.spikes[600:, order], NEW.emg[600:, ::-1])
    assert session.muscles == DAY.muscles and r2(REST.emg, output(session, REST.spikes[:, order])) > 0.6


@pytest.mark.parametrize("ids", [range(1, UNITS + 1), [*range(UNITS - 1), "x"]])
def test_ids_that_are_not_a_checkpoints_columns_are_refused(ids):
    with pytest.raises(InputError, match="column numbers, from 0 to 23"):
        Session(tiny_decoder("stream")).calibrate(NEW.spikes, NEW.emg, unit_ids=ids)


@pytest.mark.parametrize(
    ("bins", "labelled", "renewed"), [(1200, False, False), (25, True, False), (1200, True, True)]
)
def test_only_enough_emg_renews_an_old_readout(bins, labelled, renewed):
    session = Session(_good().decoder, _good().fit._replace(made_at=time.time() - 20 * 3600, readout_at=None))
    session.calibrate(NEW.spikes[:bins], NEW.emg[:bins] if labelled else None)
    assert session.fit.is_stale != renewed


def test_the_networks_own_gradient_is_torchs():
    decoder, random = tiny_decoder("stream"), np.random.default_rng(0)
    inputs, by_prediction = random.random((2, 9, UNITS), np.float32), random.random((2, 9, 3), np.float32)
    given = torch.tensor(inputs, requires_grad=True)
    prediction = decoder.model.network(given)[1]
    prediction.backward(torch.tensor(by_prediction))
    trace = decoder.adaptable.trace(inputs)
    np.testing.assert_allclose(trace.prediction, prediction.detach(), atol=1e-5)
    np.testing.assert_allclose(trace.back(by_prediction), given.grad, atol=1e-5)


def test_matching_finds_units_that_have_changed_places():
    """The network here is the best linear guess of the next bin from the last, on the units as they were."""
    scaling = _good().fit.calibration.scaling
    past = scaling(FIRST.spikes)
    weights = Ridge(100).fit(past[:-1], past[1:]).coef_.T

    class Guess:
        def trace(self, inputs):
            return Trace(inputs, inputs, None)

        def next_inputs(self, features):
            return features @ weights

    order = np.arange(UNITS)
    moved = np.argsort(-weights.std(axis=0))[:4]
    order[moved] = np.roll(moved, 1)
    bins = arrange_bins([Window(NEW.spikes)], Layout(UNITS, DAY.muscles, BIN_SIZE_S), Rig(UNITS, None), None)
    adapter = match_units(Guess(), Windows(scaling(NEW.spikes)[:, order], bins))
    found = adapter.argmax(axis=1) == order
    assert found[moved].sum() >= 2 and np.delete(found, moved).all()
