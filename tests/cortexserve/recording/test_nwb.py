import h5py
import numpy as np
import pytest
from falcon_challenge.config import FalconTask
from falcon_challenge.dataloaders import load_nwb
from pynwb.ecephys import ElectricalSeries

from cortexserve.errors import InputError
from cortexserve.recording import Fields, read_recording
from cortexserve.simulate.falcon import add_falcon_emg, new_nwb
from tests.support.recordings import add_series, falcon_envelope, raw_emg

ENDS = (np.arange(200) * 0.02).round(4)
EMG = np.random.default_rng(0).random((200, 2)).astype(np.float32)
TRAINS = [np.arange(0.005, 4, 0.002), np.array([1.01])]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "day.nwb"


@pytest.mark.parametrize(
    "ends",
    [ENDS, np.delete(ENDS + 3000, slice(50, 90)).round(4), ENDS + EMG[:, 0] / 500],
    ids=["even", "paused", "jittered"],
)
def test_equals_falcons_loader(path, ends):
    random = np.random.default_rng(1)
    # A 1 ms clock puts one spike in twenty exactly on an edge.
    trains = [np.sort(random.uniform(ends[0] - 0.1, ends[-1] + 0.1, 600)).round(3) for _ in range(3)]
    trains += [np.array([]), np.array([ends[0] - 0.02, ends[0], ends[-1]])]
    emg, mask = random.normal(size=(len(ends), 3)), random.random(len(ends)) < 0.7
    with new_nwb(path, trains, unit_ids=[40, 7, 1000, 8, 9]) as file:
        add_falcon_emg(file, emg, ["Thenar", "FDPr", "FDI"], ends, mask)

    recording = read_recording(path)
    spikes, emg, _, mask = load_nwb(path, FalconTask.m1)
    np.testing.assert_array_equal(recording.spikes, spikes, strict=True)
    np.testing.assert_array_equal(recording.emg, emg.astype(np.float32), strict=True)
    np.testing.assert_array_equal(recording.mask, mask, strict=True)
    assert recording.spikes[:, 4].sum() == 3
    assert recording.muscles == ("FDI", "FDPr", "Thenar")
    assert (recording.unit_ids, recording.bin_size_s) == (("40", "7", "1000", "8", "9"), 0.02)


def test_an_envelope_with_a_rate_and_no_trials_or_mask(path):
    with new_nwb(path, [np.arange(1, 201) / 20, TRAINS[1]]) as file:
        stored = {"conversion": 0.5, "offset": 1.0, "comments": "columns=[FCR, ECU]"}
        add_series(file, "EMG", EMG, rate=20.0, starting_time=0.05, **stored)
        file.add_invalid_time_interval(start_time=1.0, stop_time=1.12)
    recording = read_recording(path)
    np.testing.assert_allclose(recording.emg, EMG / 2 + 1, rtol=1e-6)
    assert (recording.muscles, recording.bin_size_s) == (("FCR", "ECU"), 0.05)
    assert recording.spikes[:, 0].tolist() == [0, *[1] * 198, 2]
    assert np.flatnonzero(recording.spikes[:, 1]).tolist() == [20]
    assert np.flatnonzero(~recording.mask).tolist() == [20, 21, 22]


def test_an_envelope_is_averaged_into_larger_bins_but_not_split(path):
    mask = np.arange(200) >= 100
    with new_nwb(path, TRAINS) as file:
        add_falcon_emg(file, EMG, ["a", "b"], ENDS, mask)
    fine, coarse = read_recording(path), read_recording(path, bin_size_s=0.1)
    np.testing.assert_allclose(coarse.emg, EMG.reshape(40, 5, 2).mean(axis=1), rtol=1e-6)
    np.testing.assert_array_equal(coarse.spikes, fine.spikes.reshape(40, 5, 2).sum(axis=1))
    np.testing.assert_array_equal(coarse.mask, mask[4::5])
    with pytest.raises(InputError, match="cannot be shorter"):
        read_recording(path, bin_size_s=0.01)


def test_raw_emg_on_electrodes_in_a_processing_module(caplog, path):
    raw = (raw_emg(4, 2000)[0] * 1000).astype(np.int16)
    with new_nwb(path, TRAINS) as file:
        group = file.create_electrode_group("wires", "fine wires", "arm", file.create_device("amplifier"))
        for muscle in ("ECU", "unused", "FCR"):
            file.add_electrode(group=group, location=muscle)
        electrodes = file.create_electrode_table_region([2, 0], "EMG")
        file.create_processing_module("arm", "muscles").add(
            ElectricalSeries(
                name="wires", data=raw, electrodes=electrodes, rate=2000.0, channel_conversion=[1.0, 2.0]
            )
        )
    assert not read_recording(path).labelled and "Choose from processing/arm " in caplog.text
    with pytest.raises(InputError, match=r"no leg series\. Choose from processing/arm "):
        read_recording(path, fields=Fields(emg=("leg",)))
    recording = read_recording(path, fields=Fields(emg=("arm/Wires",)))
    np.testing.assert_allclose(recording.emg, falcon_envelope(raw * [1.0, 2.0], 2000), atol=1e-6)
    assert recording.muscles == ("FCR", "ECU")
    assert np.flatnonzero(recording.spikes[:, 1]).tolist() == [51]


def test_a_pause_in_raw_emg_is_missing_and_shifts_nothing(path):
    raw, times = raw_emg(4, 1000)[0], np.arange(4000) / 1000
    kept = (times < 1) | (times >= 1.2)
    with new_nwb(path, TRAINS) as file:
        add_series(file, "emg", raw[kept], timestamps=times[kept])
        add_series(file, "eval_mask", times[kept] > 2.01, timestamps=times[kept])
    recording = read_recording(path)
    assert np.isnan(recording.emg[50:60]).all()
    np.testing.assert_allclose(recording.emg[70:], falcon_envelope(raw, 1000)[70:], atol=0.05)
    assert np.flatnonzero(recording.mask).tolist() == list(range(101, 200))


def test_a_fast_envelope_is_not_filtered_as_if_raw(path):
    size = raw_emg(4, 1000)[1]
    with new_nwb(path, TRAINS) as file:
        add_series(file, "emg", size, rate=1000.0)
    with pytest.raises(InputError, match="--emg-kind envelope"):
        read_recording(path)
    recording = read_recording(path, fields=Fields(kind="envelope"))
    np.testing.assert_allclose(recording.emg, size.reshape(200, 20, 2).mean(axis=1), rtol=1e-6)


def test_series_are_chosen_by_name_and_must_share_their_times(path):
    with new_nwb(path, TRAINS) as file:
        add_series(file, "emg_a", EMG[:, 0], timestamps=ENDS)
        add_series(file, "emg_b", EMG[:, 1], rate=50.0)
        add_series(file, "emg_late", EMG[:, 1], timestamps=ENDS + 0.02)
    recording = read_recording(path, fields=Fields(emg=("emg_b", "emg_a")))
    np.testing.assert_array_equal(recording.emg, EMG[:, ::-1])
    assert recording.muscles == ("emg_b", "emg_a")
    for names, message in [
        ((), "could be any of acquisition/emg_a, acquisition/emg_b"),
        (("emg_a", "emg_late"), "not on one time axis"),
        (("force",), "no force series"),
    ]:
        with pytest.raises(InputError, match=message):
            read_recording(path, fields=Fields(emg=names))


@pytest.mark.parametrize(
    ("trains", "emg", "timing", "message"),
    [
        (None, EMG, {"rate": 50.0}, "no units table"),
        ([np.array([])], EMG, {"rate": 50.0}, "None of its units has any spike times"),
        ([np.arange(1.0, 4000, 50)], EMG, {"rate": 50.0}, "look like milliseconds"),
        (TRAINS, EMG, {"timestamps": ENDS * 1000}, "seconds, not milliseconds"),
        (TRAINS, EMG, {"timestamps": ENDS + 3}, "one clock"),
        (TRAINS, EMG, {"timestamps": ENDS[::-1].copy()}, "must be finite and rise"),
        (TRAINS, EMG.T.copy(), {"rate": 50.0}, "with time first"),
        (TRAINS, EMG, {"rate": 1000.0}, "too short to filter"),
        ([np.full(300, 1.01)], EMG, {"rate": 50.0}, "300 spikes in bin 51"),
    ],
)
def test_bad_files_are_named(path, trains, emg, timing, message):
    with new_nwb(path, trains) as file:
        add_series(file, "emg", emg, **timing)
    with pytest.raises(InputError, match=f"day.nwb: .*{message}"):
        read_recording(path)


def test_a_units_table_without_spike_times(path):
    with new_nwb(path) as file:
        file.add_unit(obs_intervals=[[0.0, 4.0]])
        add_series(file, "emg", EMG, rate=50.0)
    with pytest.raises(InputError, match="no spike_times column"):
        read_recording(path)


def test_axes_that_do_not_align_and_a_download_cut_short(path):
    with new_nwb(path, TRAINS) as file:
        add_series(file, "emg", EMG, timestamps=ENDS)
        add_series(file, "eval_mask", np.ones(199, bool), rate=50.0)
    with pytest.raises(InputError, match=r"eval_mask \(199 values from 0 s\) is not on the time axis"):
        read_recording(path)

    with h5py.File(path, "r+") as file:
        del file["acquisition/emg/timestamps"]
        file["acquisition/emg/timestamps"] = ENDS[1:]
    with pytest.raises(InputError, match="200 samples but 199 timestamps"):
        read_recording(path)

    path.write_bytes(path.read_bytes()[:50_000])
    with pytest.raises(InputError, match="download it again"):
        read_recording(path)


def test_a_real_file_without_emg(real_data):
    path = real_data / "nwb" / "A8604-211122.nwb"
    recording = read_recording(path, bin_size_s=0.05)
    with h5py.File(path) as file:
        first = file["units/spike_times"][: file["units/spike_times_index"][0]]
    assert recording.muscles == () and recording.observed.all()
    truth = np.bincount(((first + 1e-9) / 0.05).astype(int), minlength=len(recording))
    np.testing.assert_array_equal(recording.spikes[:, 0], truth)


def test_a_real_units_table(real_data, path):
    path.write_bytes((real_data / "nwb" / "A8604-211122.nwb").read_bytes())
    with new_nwb(path.with_name("emg.nwb")) as file:
        add_series(file, "emg", np.ones(11_000), rate=10.0, starting_time=0.1)
    with h5py.File(path, "r+") as real, h5py.File(path.with_name("emg.nwb")) as made:
        made.copy("acquisition/emg", real["acquisition"])
        totals = np.diff(real["units/spike_times_index"][:], prepend=0)
    recording = read_recording(path)
    assert recording.unit_ids == ("6", "191", "206")
    np.testing.assert_array_equal(recording.spikes.sum(axis=0), totals)
