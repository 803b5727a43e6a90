import numpy as np
import pytest

from cortexserve.envelope import bin_with_emg, emg_envelope
from cortexserve.errors import InputError
from tests.support.recordings import falcon_envelope, raw_emg


@pytest.mark.parametrize(
    ("seconds", "rate_hz"), [(6, 1000), (5.999, 1000), (0.301, 1000), (3, 2048), (3, 2222)]
)
def test_equals_falcons_filters(seconds, rate_hz):
    raw, _ = raw_emg(seconds, rate_hz, muscles=3)
    raw[:, 1] *= 5
    np.testing.assert_allclose(emg_envelope(raw, rate_hz, 0.02), falcon_envelope(raw, rate_hz), atol=1e-6)


def test_equals_falcons_filters_on_real_emg(real_data):
    raw = np.loadtxt(real_data / "emg" / "biosppy_emg_1.txt")
    envelope = emg_envelope(raw.astype(np.int16), 1000, 0.02)
    np.testing.assert_allclose(envelope[:, 0], falcon_envelope(raw, 1000), atol=1e-6)


@pytest.mark.parametrize(
    ("rate_hz", "bin_size_s"),
    [(400, 0.02), (600, 0.05), (1000, 0.1), (1000, 0.001), (1017.2526, 0.01), (30000, 0.02), (2000, 1 / 60)],
)
def test_follows_the_muscle_at_any_rate_and_bin_size(rate_hz, bin_size_s):
    raw, size = raw_emg(8, rate_hz, muscles=1)
    envelope = emg_envelope(raw, rate_hz, bin_size_s)
    assert len(envelope) == round(8 / bin_size_s)
    truth = size[(np.arange(len(envelope)) * bin_size_s * rate_hz).round().astype(int), 0]
    assert np.corrcoef(envelope[:, 0], truth)[0, 1] > 0.9


def test_a_rate_that_is_no_simple_fraction_does_not_slide():
    rate_hz = 1000.2
    raw = np.random.default_rng(0).normal(size=round(300 * rate_hz))
    raw[round(298.96 * rate_hz) : round(299.04 * rate_hz)] *= 100
    burst = emg_envelope(raw, rate_hz, 0.02)[14940:14961, 0]
    assert np.average(np.arange(-10, 11), weights=burst**4) == pytest.approx(0, abs=0.5)


def test_missing_samples_spoil_only_their_own_bins():
    raw, _ = raw_emg(20, 1000, muscles=3)
    whole = emg_envelope(raw, 1000, 0.02)
    raw[5000:5200, 0] = raw[777, 1] = np.nan
    before = raw.copy()
    envelope = emg_envelope(raw, 1000, 0.02)
    np.testing.assert_array_equal(raw, before)
    rows, muscles = np.nonzero(np.isnan(envelope))
    assert set(muscles) == {0}
    assert set(range(250, 261)) <= set(rows) <= set(range(247, 264))
    assert np.nanmax(np.abs(envelope - whole)) < 0.1


def test_a_dead_channel_is_zero_and_an_absent_one_is_missing():
    raw, _ = raw_emg(2, 1000, muscles=3)
    raw[:, 1], raw[:, 2] = 2048, np.nan
    envelope = emg_envelope(raw, 1000, 0.02)
    assert envelope[:, 0].mean() > 0.2
    assert (envelope[:, 1] == 0).all()
    assert np.isnan(envelope[:, 2]).all()


def test_the_unit_of_the_signal_changes_nothing():
    raw, _ = raw_emg(2, 1000)
    np.testing.assert_allclose(emg_envelope(raw * 1e-6, 1000, 0.02), emg_envelope(raw, 1000, 0.02), atol=1e-6)


def test_each_row_holds_the_spikes_just_before_its_emg():
    spikes, emg = bin_with_emg([[9.99, 10.0, 10.5]], raw_emg(1, 1000)[0], 1000, 0.02, start_s=10)
    assert len(spikes) == len(emg) == 50
    assert np.flatnonzero(spikes).tolist() == [0, 1, 26]


@pytest.mark.parametrize(
    ("raw", "rate_hz", "bin_size_s", "message"),
    [
        (np.arange(300), 1000, 0.02, "too short to filter: give at least 0.32 s"),
        (np.arange(5), 1000, 0.02, "too short"),
        (np.ones((2, 1000)), 1000, 0.02, "transpose"),
        (np.ones(1000), 1000, 0.02, "flat"),
        (np.full(1000, np.nan), 1000, 0.02, "Every sample"),
        (np.full(1000, np.inf), 1000, 0.02, "infinite"),
        (np.arange(1000), 50, 0.02, "envelope already"),
        (np.arange(1000), 1000, 20, "not milliseconds"),
        (np.arange(1000), 1000, 0.0001, "shorter than one sample"),
        ([[1, 2], [3]], 1000, 0.02, "differ in length"),
        (["a"] * 1000, 1000, 0.02, "must hold numbers"),
    ],
)
def test_bad_input_is_named(raw, rate_hz, bin_size_s, message):
    with pytest.raises(InputError, match=message):
        emg_envelope(raw, rate_hz, bin_size_s)
