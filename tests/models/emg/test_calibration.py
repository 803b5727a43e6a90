from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

from cortexserve.errors import InputError, LimitError
from cortexserve.recording import read_recording
from cortexserve.wire.decoding import Window
from models.emg.calibration import ridge
from models.emg.decoder import Layout
from models.emg.scaling import measure_units
from models.emg.scores import r2, r2_per_muscle
from tests.support.decoders import BIN_SIZE_S, UNITS, calibrate, day, decode, tiny_decoder

KINDS = ["linear", "stream", "cortexfm"]
FIRST, REST = day()[:1200], day()[1200:]


def fit(decoder, spikes=FIRST.spikes, emg=FIRST.emg, mask=None, **options):
    return calibrate(decoder, [Window(spikes, emg, mask)], **{"bin_size_s": BIN_SIZE_S} | options)


def output(decoder, calibration, spikes=REST.spikes):
    return decode(decoder, calibration, spikes)


@given(st.integers(0, 2**32 - 1))
def test_r2_is_scikit_learns(seed):
    truth, estimate = np.random.default_rng(seed).normal(size=(2, 30, 3)) * [1, 5, 0.1]
    assert r2(truth, estimate) == pytest.approx(r2_score(truth, estimate, multioutput="variance_weighted"))
    assert r2_per_muscle(truth, estimate) == pytest.approx(
        r2_score(truth, estimate, multioutput="raw_values")
    )


def test_with_one_penalty_the_readout_and_its_folds_are_scikit_learns_ridge(monkeypatch):
    monkeypatch.setattr(ridge, "PRIOR_SECONDS", np.array([2.0]))
    random = np.random.default_rng(0)
    features, prediction = random.normal(1, 2, (500, 6)), random.normal(size=(500, 2))
    emg = 3 * prediction + 0.2 * features[:, :2] + random.normal(size=(500, 2))
    readout, unseen, _ = ridge.fit_ridge(features, prediction, emg, 0.05)

    def oracle(bins):
        scale = emg[bins].std(0) / prediction[bins].std(0)
        model = Ridge(2.0 / 0.05 * features.var(0).sum()).fit(
            features[bins], (emg - scale * prediction)[bins]
        )
        return model.predict(features) + scale * prediction

    inside = (np.abs(emg) < 4).all(axis=1)  # clear of the limits on the output
    np.testing.assert_allclose(readout(features, prediction)[inside], oracle(slice(None))[inside], atol=1e-4)
    np.testing.assert_allclose(
        unseen[:100][inside[:100]], oracle(slice(100, None))[:100][inside[:100]], atol=1e-4
    )


@pytest.mark.parametrize("kind", KINDS)
def test_labels_may_be_in_any_unit(kind):
    decoder, units = tiny_decoder(kind), np.array([1e-6, 1.0, 5e3])
    plain, scaled = fit(decoder)[0], fit(decoder, emg=FIRST.emg * units + units)[0]
    np.testing.assert_allclose(output(decoder, scaled) / units - 1, output(decoder, plain), atol=2e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_the_cross_validated_score_foretells_unseen_bins_and_sees_through_noise(kind):
    decoder = tiny_decoder(kind)
    calibration, report = fit(decoder)
    assert report.r2_after == pytest.approx(r2(REST.emg, output(decoder, calibration)), abs=0.2)
    assert fit(decoder, emg=np.random.default_rng(0).random(FIRST.emg.shape))[1].r2_after < 0
    calibration = fit(decoder, emg=None)[0] if decoder.uncalibrated else calibration
    before = decoder.uncalibrated and r2(
        FIRST.emg, output(decoder, replace(calibration, readout=decoder.uncalibrated.readout), FIRST.spikes)
    )
    assert report.r2_before == pytest.approx(before)


def test_masked_and_missing_bins_are_not_fitted():
    decoder, mask = tiny_decoder("linear"), np.arange(1200) % 400 >= 100
    masked, report = fit(decoder, emg=np.where(mask[:, None], FIRST.emg, 1e6), mask=mask)
    missing, _ = fit(decoder, emg=np.where(mask[:, None], FIRST.emg, np.nan))
    assert report.bins == 900
    np.testing.assert_array_equal(output(decoder, masked), output(decoder, missing))
    assert r2(REST.emg, output(decoder, masked)) > 0.5


def test_each_window_runs_from_a_fresh_state():
    decoder = tiny_decoder("cortexfm")
    windows = [Window(part.spikes, part.emg) for part in (FIRST[:600], FIRST[600:])]
    scores = [calibrate(decoder, order)[1].r2_before for order in (windows, windows[::-1])]
    assert scores[0] == pytest.approx(scores[1], abs=1e-9)


def test_muscles_are_matched_by_name_and_one_left_out_keeps_its_readout():
    decoder, names = tiny_decoder("stream"), [name.upper() for name in day().muscles]
    shuffled, _ = fit(decoder, emg=FIRST.emg[:, ::-1], muscles=names[::-1])
    np.testing.assert_allclose(output(decoder, shuffled), output(decoder, fit(decoder)[0]), atol=1e-5)
    partial, report = fit(decoder, emg=FIRST.emg[:, 1:], muscles=names[1:])
    assert report.r2_per_muscle[0] is None
    own = replace(partial, readout=decoder.uncalibrated.readout)
    np.testing.assert_allclose(output(decoder, partial)[:, 0], output(decoder, own)[:, 0])


@pytest.mark.parametrize("names", [None, tuple(f"e{unit}" for unit in range(UNITS))])
def test_units_are_matched_by_id_and_absent_ones_are_silent(names):
    decoder = tiny_decoder("stream", layout=Layout(UNITS, day().muscles, BIN_SIZE_S, names))
    sent = np.random.default_rng(0).permutation(np.arange(2, UNITS))
    ids = [names[unit] if names else str(unit) for unit in sent]
    matched, report = fit(decoder, spikes=FIRST.spikes[:, sent], unit_ids=ids)
    alive = np.arange(UNITS, dtype=np.uint8).clip(1, 2) - 1
    zeroed, zeroed_report = fit(decoder, spikes=FIRST.spikes * alive)
    assert (report.absent_units, zeroed_report.silent_units) == (list(names or "01")[:2], [0, 1])
    expected = output(decoder, zeroed, REST.spikes * alive)
    np.testing.assert_allclose(output(decoder, matched, REST.spikes[:, sent]), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["linear", "stream"])
def test_without_emg_the_scaling_is_new_and_the_readout_is_kept(kind):
    decoder = tiny_decoder(kind)
    previous, _ = fit(decoder)
    calibration, report = fit(decoder, spikes=day(1).spikes, emg=None, previous=previous)
    assert calibration.readout is previous.readout
    assert (report.r2_before, report.r2_after, report.r2_per_muscle) == (None, None, None)
    roots = np.sqrt(day(1).spikes.astype(float))
    expected = (roots - roots.mean(0)) / (roots.std(0) + 0.2)
    limit = calibration.scaling.limit
    np.testing.assert_allclose(
        replace(calibration.scaling, adapter=None)(day(1).spikes), expected.clip(-limit, limit), atol=1e-5
    )


def test_a_burst_during_calibration_stays_out_of_the_statistics():
    burst = np.concatenate([FIRST.spikes, np.full((10, UNITS), 40, np.uint8)])
    np.testing.assert_allclose(measure_units(burst, BIN_SIZE_S).rate, FIRST.spikes.mean(0), rtol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("units", [3, slice(None)])
def test_a_burst_cannot_throw_the_output_far(kind, units):
    decoder, spikes = tiny_decoder(kind), REST.spikes[:100].copy()
    spikes[20:60, units] = 255
    emg, low, high = output(decoder, fit(decoder)[0], spikes), FIRST.emg.min(0), FIRST.emg.max(0)
    assert (emg >= low).all() and (emg <= high + 0.06 * (high - low)).all()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("stream", {"spikes": FIRST.spikes[:399], "emg": FIRST.emg[:399]}, "at least 400 bins"),
        ("stream", {"mask": np.arange(1200) < 399}, "at least 400 bins"),
        ("linear", {"spikes": FIRST.spikes[:999], "emg": FIRST.emg[:999], "bin_size_s": 0.02}, r"\(20 s\)"),
        ("linear", {"bin_size_s": None}, "needs bin_size_s"),
        ("linear", {"bin_size_s": 20}, "in seconds"),
        ("linear", {"emg": None}, "needs emg"),
        ("linear", {"emg": np.ones((1200, 3))}, "does not vary"),
        ("linear", {"spikes": FIRST.spikes * 0}, "No unit fires"),
        ("stream", {"bin_size_s": 0.02}, "bins of 0.05 s"),
        ("stream", {"spikes": FIRST.spikes[:, 1:]}, "takes 24 units"),
        ("stream", {"emg": FIRST.emg[:, 1:]}, "has 3 muscles"),
        ("stream", {"emg": FIRST.emg[1:]}, "one row for each"),
        ("stream", {"emg": FIRST.emg.astype(float) * 1e300}, "too large"),
        ("stream", {"muscles": ["a", "b", "c"]}, "none of the decoder's"),
        ("stream", {"unit_ids": ["a"]}, "1 unit_ids for 24 columns"),
    ],
)
def test_what_cannot_be_fitted_is_named(kind, options, message):
    with pytest.raises(InputError, match=message):
        fit(tiny_decoder(kind), **options)


def test_many_units_with_many_patterns_of_missing_emg_are_refused():
    emg = FIRST.emg.copy()
    emg[[0, 1, 2], [0, 1, 2]] = np.nan
    with pytest.raises(LimitError, match="miss the same bins"):
        fit(tiny_decoder("linear"), np.tile(FIRST.spikes, 42), emg)


def test_linear_reaches_its_floor_on_the_later_days(real_data):
    decoder, scores = tiny_decoder("linear"), []
    for date in ("0829", "0905", "0928"):
        recording = read_recording(real_data / "miller" / f"spike_2012{date}.npz")
        calibration, _ = fit(decoder, recording.spikes[:1200], recording.emg[:1200])
        scores.append(r2(recording.emg[1200:], output(decoder, calibration, recording.spikes[1200:])))
    assert np.mean(scores) >= 0.61
