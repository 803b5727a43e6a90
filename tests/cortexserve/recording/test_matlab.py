from dataclasses import replace

import numpy as np
import pytest
from scipy.io import loadmat
from scipy.sparse import csc_array

from cortexserve.envelope import emg_envelope
from cortexserve.errors import InputError
from cortexserve.recording import Fields, read_recording, read_recordings, write_recording
from cortexserve.simulate.falcon import spike_times_of
from cortexserve.simulate.recordings import simulate_recording
from tests.support.matlab import lab_struct, save_matlab
from tests.support.recordings import assert_same_recording, raw_emg

DAY = replace(simulate_recording(seconds=6, units=5, muscles=3, bin_size_s=0.03), unit_ids=None)
LAB = lab_struct(DAY)
NAMED = Fields(("emgdatabin",), "auto", ("emgguide",), "spikeratedata", "timeframe")
TRAINS = spike_times_of(DAY.spikes, np.arange(len(DAY)) * 0.03, 0.03)


@pytest.fixture(params=["7", "7.3"])
def read(request, tmp_path):
    def read(changes=(), bin_size_s=None, **fields):
        path = save_matlab(tmp_path / "day.mat", {"binnedData": LAB | dict(changes)}, request.param)
        return read_recording(path, fields=replace(NAMED, **fields), bin_size_s=bin_size_s)

    return read


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"spikeratedata": DAY.spikes},
        {"spikeratedata": LAB["spikeratedata"].round()},
        {"spikeratedata": LAB["spikeratedata"].T, "emgdatabin": DAY.emg.T},
        {"spikeratedata": TRAINS},
        {"spikeratedata": np.split(DAY.spikes, [70]), "emgdatabin": np.split(DAY.emg, [70])},
        {"emgguide": list(DAY.muscles), "notes": ["a", 1.0], "stim": np.empty(0), "mask": np.ones(5)},
        {"timeframe": 0.03},
        {"timeframe": LAB["timeframe"] + 5000},
    ],
    ids=["rates", "counts", "rounded", "turned", "times", "trials", "cells", "bin size", "late clock"],
)
def test_each_way_of_saving_a_day_gives_the_same_recording(read, changes):
    assert_same_recording(read(changes), DAY)


def test_sparse_rasters_and_struct_arrays(tmp_path):
    units = np.array([(train, 1) for train in TRAINS], [("ts", object), ("id", object)])
    path = save_matlab(tmp_path / "day.mat", LAB | {"units": units, "raster": csc_array(DAY.spikes * 1.0)})
    for field in ("units.ts", "Raster"):
        assert_same_recording(read_recording(path, fields=replace(NAMED, spikes=field)), DAY)


def test_outputs_are_joined_and_named(read):
    force = {
        "force": -DAY.emg[:, :2],
        "axes": ["x", "y"],
        "channels": np.c_[[1, 1, 2, 3, 3], [1, 2, 1, 1, 2]],
    }
    both = read(force, emg=("force", "emgdatabin"), muscle_names=("axes", "emgguide"), unit_ids="channels")
    assert both.muscles == ("x", "y", *DAY.muscles) and both.unit_ids == ("1_1", "1_2", "2_1", "3_1", "3_2")
    np.testing.assert_array_equal(both.emg, np.c_[-DAY.emg[:, :2], DAY.emg])
    assert read(force, emg=("force",), muscle_names=()).muscles == ("force_0", "force_1")
    assert read(force, emg=("force",), muscle_names=("Fx", "Fy")).muscles == ("Fx", "Fy")
    alone = read(emg=(), muscle_names=(), unit_ids="spikeguide")
    assert not alone.labelled and alone.unit_ids[0] == "ee00u0"
    np.testing.assert_array_equal(alone.spikes, DAY.spikes)


def test_longer_bins_sum_the_counts_and_keep_an_outage(read):
    rates = LAB["spikeratedata"].copy()
    rates[41:60] = np.nan
    longer = read({"spikeratedata": rates}, bin_size_s=0.06)
    assert np.flatnonzero(~longer.observed).tolist() == list(range(20, 30))
    np.testing.assert_array_equal(longer.spikes[30:], DAY.spikes.reshape(100, 2, 5).sum(axis=1)[30:])
    np.testing.assert_allclose(longer.emg, DAY.emg.reshape(100, 2, 3).mean(axis=1), rtol=1e-6)


def test_a_raster_beside_raw_emg(read):
    raw, raster = raw_emg(4, 1000, 3)[0], np.zeros((4000, 5))
    raster[[10, 20, 21, 3000], 2] = 1
    day = read({"spikeratedata": raster, "emgdatabin": raw, "timeframe": np.arange(4000) / 1000})
    assert day.bin_size_s == 0.02 and np.repeat(np.arange(200), day.spikes[:, 2]).tolist() == [1, 1, 2, 150]
    np.testing.assert_allclose(day.emg, emg_envelope(raw, 1000, 0.02), atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"spikeratedata": LAB["spikeratedata"] * 0.7 + 3.3}, {}, "smoothed or normalised"),
        (
            {"spikeratedata": DAY.spikes * 20.0},
            {"times": None, "bin_size_s": 0.02},
            "like rates in bins of 0.05",
        ),
        (
            {"spikeratedata": DAY.spikes * 20.0},
            {"times": None, "bin_size_s": 0.1},
            "like rates in bins of 0.05",
        ),
        ({"spikeratedata": np.where(np.eye(200, 5), np.nan, DAY.spikes)}, {}, "Column 1 .* has NaN"),
        ({"spikeratedata": (LAB["spikeratedata"] * 0.7 + 9).round()}, {}, "smoothed and rounded"),
        ({"timeframe": np.arange(200.0) * 30}, {}, "not milliseconds"),
        ({"timeframe": np.arange(200.0)}, {}, "not milliseconds"),
        ({"timeframe": np.arange(200) % 50 * 0.03}, {}, "finite and rise"),
        ({"emgdatabin": DAY.emg[1:]}, {}, "199 rows, not 200"),
        ({"old": {"timeframe": 0.05}}, {}, "could be any of"),
        ({}, {"times": None}, "how long a row lasts"),
        ({}, {"bin_size_s": 0.05}, "a multiple"),
        ({}, {"muscle_names": ("emgguid",)}, "no field emgguid"),
        ({}, {"spikes": "spikeguide"}, "not a time series"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(read, changes, options, message):
    with pytest.raises(InputError, match=message):
        read(changes, **options)


def test_without_names_it_lists_the_fields_that_could_serve(read):
    with pytest.raises(InputError, match="These could serve") as refusal:
        read(spikes=None)
    assert [note.split()[:2] for note in refusal.value.__notes__[:3]] == [
        ["--spikes", "binnedData.spikeratedata"],
        ["--emg", "binnedData.emgdatabin"],
        ["--times", "binnedData.timeframe"],
    ]


def test_a_recordings_own_names_need_no_options_and_other_files_do_not_spoil_a_folder(tmp_path):
    own = {"spikes": DAY.spikes, "EMG": DAY.emg, "muscles": list(DAY.muscles), "bin_size_s": 0.03}
    save_matlab(tmp_path / "day.mat", own)
    assert_same_recording(*read_recordings([tmp_path]), DAY)
    save_matlab(tmp_path / "day.mat", {"notes": "none"})
    write_recording(tmp_path / "day.npz", DAY)
    assert_same_recording(*read_recordings([tmp_path]), DAY)


def test_a_real_file(real_data):
    path = real_data / "lab" / "Spike_08-20-12_WF_001.mat"
    day, truth = read_recording(path, fields=NAMED), loadmat(path, simplify_cells=True)["binnedData"]
    np.testing.assert_array_equal(day.spikes * 20.0, truth["spikeratedata"])
    np.testing.assert_array_equal(day.emg, truth["emgdatabin"])
    assert (day.bin_size_s, day.muscles[:2], day.mask.all()) == (0.05, ("PT", "FDS"), True)
