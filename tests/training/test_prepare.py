import numpy as np
import pytest

from cortexserve.errors import InputError
from cortexserve.recording import read_recording, read_recordings, write_recording
from cortexserve.recording.files import find_recordings
from cortexserve.simulate.falcon import HELD_IN_DATES, falcon_day, new_nwb, write_dandiset
from cortexserve.simulate.recordings import simulate_recording
from tests.support.recordings import add_series, assert_same_recording, falcon_envelope, raw_emg
from training.prepare import cohort as prepare_cohort
from training.prepare.command import main

DAY = simulate_recording(seconds=1, units=4, muscles=3)


def prepare(*arguments):
    main([str(argument) for argument in arguments])


def test_a_dandiset_and_its_prepared_copy_train_on_held_in_calibration_only(tmp_path, capsys):
    dandiset = tmp_path / "000941"
    write_dandiset(tmp_path, calibration_s=3, minival_s=1, held_out_s=2)
    prepare("--data", dandiset, "--out", tmp_path / "prepared")
    assert "150 bins of 20 ms, 73% in the mask; 64 units" in capsys.readouterr().out
    assert sorted(path.stem for path in (tmp_path / "prepared").iterdir()) == sorted(
        path.stem for path in dandiset.glob("*/*.nwb")
    )
    days = read_recordings([tmp_path / "prepared"], for_training=True)
    for day, date in zip(days, HELD_IN_DATES, strict=True):
        assert_same_recording(day, falcon_day(date, 3))

    held_in = sorted(dandiset.glob("*held-in-calib/*.nwb"))
    assert find_recordings([dandiset], for_training=True) == held_in
    assert find_recordings(sorted(dandiset.glob("*/*.nwb")), for_training=True) == held_in
    assert len(find_recordings([dandiset / "sub-MonkeyL-held-out-calib"], for_training=True)) == 3


def test_another_labs_raw_emg(tmp_path):
    raw, path = raw_emg(2, 1000, muscles=3)[0], tmp_path / "lab.nwb"
    with new_nwb(path, [np.array([5.03])]) as file:
        add_series(file, "arm", raw, rate=1000.0, starting_time=5.0)
    common = "--data", path, "--emg", "arm", "--out", tmp_path / "out"
    prepare(*common, "--muscle-names", "FCR", "ECU", "APL", "--muscles", "APL", "FCR")
    recording = read_recording(tmp_path / "out" / "lab.zarr")
    np.testing.assert_allclose(recording.emg, falcon_envelope(raw, 1000)[:, [2, 0]], atol=1e-6)
    assert (recording.muscles, np.flatnonzero(recording.spikes).tolist()) == (("APL", "FCR"), [2])

    prepare(*common, "--bin-size", 0.05, "--format", "npz")
    recording = read_recording(tmp_path / "out" / "lab.npz")
    assert (len(recording), recording.bin_size_s, recording.muscles[0]) == (40, 0.05, "arm_0")


def test_results_are_replaced_only_on_request_and_inputs_never(tmp_path):
    out = tmp_path / "prepared"
    write_recording(tmp_path / "day.npz", DAY)
    prepare("--data", tmp_path, "--out", out)
    write_recording(tmp_path / "day.npz", DAY[:10], overwrite=True)
    with pytest.raises(InputError, match="--overwrite"):
        prepare("--data", tmp_path, "--out", out)
    assert len(read_recording(out / "day.zarr")) == 50
    prepare("--data", tmp_path, "--out", out, "--overwrite")
    assert [len(recording) for recording in read_recordings([out])] == [10]
    with pytest.raises(InputError, match="one of the inputs"):
        prepare("--data", out, "--out", out, "--overwrite")


def test_a_refusal_is_one_line_and_writes_nothing(tmp_path):
    write_recording(tmp_path / "a.npz", DAY)
    with pytest.raises(InputError, match="Only NWB and MATLAB"):
        prepare("--data", tmp_path, "--out", tmp_path / "out", "--bin-size", 0.05)
    with pytest.raises(InputError, match="--out must be a folder"):
        prepare("--data", tmp_path, "--out", tmp_path / "out.zarr")
    (tmp_path / "b.npz").write_bytes(b"PK")
    with pytest.raises(InputError, match=r"b\.npz cannot be read"):
        prepare("--data", tmp_path, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "options",
    [("--abide",), ("--cohort", "--data", "scans"), ("--phenotype", "table.csv", "--data", "scans")],
)
def test_cohort_options_hand_over_to_the_cohort_builder(tmp_path, monkeypatch, options):
    calls = []
    monkeypatch.setattr(prepare_cohort, "run", calls.append)
    prepare(*options, "--out", tmp_path / "cohort.npz")
    assert [arguments.out for arguments in calls] == [tmp_path / "cohort.npz"]


def test_data_is_required(tmp_path):
    with pytest.raises(InputError, match="required: --data"):
        prepare("--out", tmp_path)
