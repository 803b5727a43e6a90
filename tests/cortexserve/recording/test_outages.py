from dataclasses import replace

import numpy as np
import pytest

from cortexserve.recording import read_recording, write_recording
from cortexserve.recording.outages import stopped
from cortexserve.simulate.falcon import new_nwb
from cortexserve.simulate.recordings import simulate_recording
from tests.support.recordings import add_series

ENDS = np.arange(1, 501) * 0.02


@pytest.mark.parametrize("name", ["day.npz", "day.zarr"])
def test_a_stop_of_the_whole_array_is_masked_reported_and_kept(tmp_path, caplog, name):
    day = simulate_recording(seconds=20)
    day.spikes[100:150] = day.spikes[400:] = day.spikes[200] = 0
    write_recording(tmp_path / "first.npz", replace(day, mask=np.arange(1000) >= 10))
    write_recording(tmp_path / name, read_recording(tmp_path / "first.npz"))
    assert "for 13 s (65%), which is masked: 2 to 3 s, 8 to 20 s" in caplog.text
    day = read_recording(tmp_path / name)
    assert np.flatnonzero(day.mask).tolist() == [*range(10, 100), *range(150, 400)]
    assert [len(part) for part in day[50:].stretches()] == [50, 250]


@pytest.mark.parametrize(("units", "hz"), [(1, 2), (3, 40), (10, 1), (96, 0.2), (96, 10)])
@pytest.mark.parametrize("bin_size_s", [0.001, 0.05])
def test_quiet_units_are_no_outage(units, hz, bin_size_s):
    swing = 1 + np.sin(np.arange(20_000) * bin_size_s * 3)[:, None] * 0.7
    spikes = np.random.default_rng(units).poisson(hz * bin_size_s * swing, (20_000, units))
    assert not stopped(spikes, bin_size_s).any()


@pytest.mark.parametrize(
    ("spans", "lost", "cleared"),
    [
        ([[[0, 4], [4, 5], [7.01, 10]]] * 3, range(250, 351), []),
        ([[[0, 10]], [[0, 10]], [[0, 9]]], range(450, 500), []),
        ([[[0, 10]], [[0, 1]], [[0, 9]]], range(450, 500), [1]),
    ],
    ids=["all pause", "one ends early", "one is brief"],
)
def test_units_that_the_file_says_were_not_observed(tmp_path, spans, lost, cleared):
    with new_nwb(tmp_path / "day.nwb") as file:
        for own in spans:
            file.add_unit(spike_times=ENDS - 0.01, obs_intervals=np.array(own, float))
        add_series(file, "emg", np.sin(ENDS), timestamps=ENDS)
    day = read_recording(tmp_path / "day.nwb")
    assert np.flatnonzero(~day.observed).tolist() == np.flatnonzero(~day.mask).tolist() == list(lost)
    assert np.flatnonzero(~day.spikes.any(axis=0)).tolist() == cleared


def test_real_days(real_data):
    for path in (real_data / "miller").glob("*.npz"):
        lengths = [len(part) for part in read_recording(path).stretches()]
        assert lengths == ([15188, 3484] if "0912" in path.name else [24000])
