import numpy as np
import pandas as pd
import pytest
from falcon_challenge.dataloaders import bin_units
from hypothesis import given
from hypothesis import strategies as st

from cortexserve.binning import bin_spikes, bin_spikes_at
from cortexserve.errors import InputError, LimitError

trains_in_ms = st.lists(st.lists(st.integers(-50, 1100), max_size=60), min_size=1, max_size=4)


@given(
    trains_in_ms, st.sampled_from([1, 7, 10, 20, 50]), st.integers(50, 1000), st.sampled_from([0, 3, 86400])
)
def test_counts_equal_whole_number_arithmetic(trains, bin_ms, duration_ms, start_s):
    bins = duration_ms // bin_ms
    expected = np.zeros((bins, len(trains)), np.uint8)
    for unit, train in enumerate(trains):
        for ms in train:
            if 0 <= ms <= bins * bin_ms:
                expected[min(ms // bin_ms, bins - 1), unit] += 1
    seconds = [start_s + np.array(train) / 1000 for train in trains]
    counts = bin_spikes(seconds, bin_ms / 1000, duration_ms / 1000, start_s=start_s)
    np.testing.assert_array_equal(counts, expected, strict=True)


@given(trains_in_ms, st.lists(st.sampled_from([20, 20, 20, 19, 21, 5, 100]), min_size=1, max_size=40))
def test_counts_at_uneven_timestamps_equal_falcons(trains, steps_ms):
    ends = np.cumsum(steps_ms) / 1000
    seconds = [np.array(train) / 1000 for train in trains]
    expected = bin_units(pd.DataFrame({"spike_times": seconds}), 0.02, ends)
    np.testing.assert_array_equal(bin_spikes_at(seconds, ends, 0.02), expected, strict=True)


def test_a_bin_whose_spikes_come_in_two_passes_is_counted_whole(monkeypatch):
    monkeypatch.setattr("cortexserve.binning.SPIKES_AT_ONCE", 3)
    assert bin_spikes([[0.1, 0.6, 0.2, 0.3], [0.7, 0.8, 0.9]], 0.5, 1).tolist() == [[3, 0], [1, 3]]
    with pytest.raises(InputError, match="Unit 1 has 257 spikes in bin 0"):
        bin_spikes([[0.1], np.full(257, 0.1)], 0.5, 1)


def test_a_duration_just_under_whole_bins_keeps_its_last_bin():
    assert 0.3 / 0.1 < 3
    assert bin_spikes([[0.25]], 0.1, 0.3)[:, 0].tolist() == [0, 0, 1]
    assert bin_spikes([[0.25]], 0.1, 0.299)[:, 0].tolist() == [0, 0]


def test_a_spike_on_an_edge_opens_the_next_bin_and_one_at_the_very_end_counts():
    assert bin_spikes([[0.0, 0.3, 0.5, 0.501]], 0.1, 0.5)[:, 0].tolist() == [1, 0, 0, 1, 1]


def test_milliseconds_are_refused_but_a_short_stretch_of_a_long_recording_is_not():
    times = np.arange(0.005, 3000, 0.1)
    assert bin_spikes([times], 0.02, 1.0).sum() == 10
    with pytest.raises(InputError, match="milliseconds"):
        bin_spikes([times * 1000], 0.02, 3000)


@pytest.mark.parametrize(
    ("spike_times", "bin_size_s", "duration_s", "message"),
    [
        ([np.full(256, 0.03)], 0.02, 1, "256 spikes in bin 1"),
        ([[0.1], [np.nan]], 0.02, 1, "unit 1 hold NaN"),
        ([0.1, 0.2], 0.02, 1, "for each unit"),
        ([["soon"]], 0.02, 1, "for each unit"),
        ([], 0.02, 1, "for each unit"),
        ([[0.1]], 20, 1000, "not milliseconds"),
        ([[0.1]], 0, 1, "above 0"),
        ([[0.1]], 0.02, 0.01, "at least one bin"),
        ([[0.1]], 0.02, np.inf, "finite"),
    ],
)
def test_bad_input_is_named(spike_times, bin_size_s, duration_s, message):
    with pytest.raises(InputError, match=message):
        bin_spikes(spike_times, bin_size_s, duration_s)


def test_too_many_bins_are_refused_before_they_are_made():
    with pytest.raises(LimitError, match="over the limit"):
        bin_spikes([[0.1]], 0.02, 1e12)
