import io
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from cortexserve.errors import InputError
from cortexserve.recording import Recording, match_names, read_recording, read_recordings, write_recording
from cortexserve.simulate.recordings import simulate_recording
from tests.support.recordings import assert_same_recording

DAY = replace(simulate_recording(seconds=1, units=4, muscles=3), unit_ids=("e1", "e2", "e3", "e4"))


def save(path, **changes):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **{key: value for key, value in (vars(DAY) | changes).items() if value is not None})
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("recordings")


@st.composite
def recordings(draw):
    bins, units = draw(st.integers(1, 6)), draw(st.integers(1, 4))
    names = st.text("aBé中/ ,", min_size=1, max_size=4).map(str.strip).filter(bool)
    muscles = draw(st.lists(names, min_size=1, max_size=3, unique=True))
    return Recording(
        name="any",
        spikes=draw(arrays(np.uint8, (bins, units))),
        emg=draw(arrays(np.float32, (bins, len(muscles)), elements={"allow_infinity": False})),
        mask=draw(arrays(bool, bins)),
        muscles=tuple(muscles),
        bin_size_s=draw(st.floats(0.001, 1)),
        unit_ids=draw(st.none() | st.lists(names, min_size=units, max_size=units, unique=True).map(tuple)),
    )


@settings(max_examples=settings().max_examples // 2)
@given(recordings(), st.sampled_from(["any.npz", "any.zarr"]))
def test_what_is_written_is_read_back(folder, recording, name):
    write_recording(folder / name, recording, overwrite=True)
    assert_same_recording(read_recording(folder / name), recording)
    assert not list(folder.glob(".*"))


@given(st.data())
def test_a_damaged_file_is_refused_or_still_right(folder, data):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, spikes=DAY.spikes, emg=DAY.emg, muscles=DAY.muscles, bin_size_s=0.02)
    content = bytearray(buffer.getvalue())
    place = data.draw(st.integers(0, len(content) - 1))
    content[place] ^= data.draw(st.integers(1, 255))
    (folder / "damaged.npz").write_bytes(content[:place] if data.draw(st.booleans()) else content)
    try:
        recording = read_recording(folder / "damaged.npz")
    except InputError as error:
        assert "damaged.npz" in str(error)
    else:
        assert_same_recording(recording, replace(DAY, unit_ids=None))


def test_a_file_as_other_tools_save_it(tmp_path):
    path = save(
        tmp_path / "day.npz",
        spikes=np.asfortranarray(DAY.spikes, float),
        emg=None,
        EMG=DAY.emg.astype(">f8"),
        mask=np.ones((len(DAY), 1), int),
        muscles=np.array([[name.encode() + b"  " for name in DAY.muscles]]),
        bin_size_s=np.array([[0.02]], np.float32),
        unit_ids=np.array([1.0, 2.0, 5.0, 9.0]),
        notes=np.array({"never": "unpickled"}),
    )
    assert_same_recording(read_recording(path), replace(DAY, unit_ids=("1", "2", "5", "9")))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"emg": None, "bin_size_s": None}, "needs emg, bin_size_s; this holds name, spikes"),
        ({"spikes": DAY.spikes.T}, "time comes first"),
        ({"emg": DAY.emg.T}, "time comes first"),
        ({"spikes": DAY.spikes.T, "emg": DAY.emg.T}, "time comes first"),
        ({"spikes": DAY.spikes[:, :3].T, "emg": DAY.emg.T, "mask": None}, "Transpose emg"),
        ({"emg": DAY.emg[1:]}, "one time axis"),
        ({"spikes": DAY.spikes[:, 0]}, "must be bins × units"),
        ({"spikes": DAY.spikes + 0.5}, "fractional"),
        ({"spikes": DAY.spikes + np.int16(256)}, "too large"),
        ({"spikes": DAY.spikes - np.int16(1)}, "negative"),
        ({"emg": DAY.emg * np.inf}, "infinite"),
        ({"emg": DAY.emg * np.float64(1e300)}, "infinite"),
        ({"emg": DAY.emg.astype(str)}, "must hold numbers"),
        ({"mask": DAY.mask[1:]}, "each of the 50 bins"),
        ({"mask": np.arange(50)}, "true or false"),
        ({"muscles": ["FCR", "ECU", "fcr"]}, "'fcr' occurs twice"),
        ({"muscles": ["FCR", "ECU"]}, "2 names, but emg has 3 columns"),
        ({"muscles": ["FCR", "ECU", " "]}, "empty name"),
        ({"muscles": np.array(DAY.muscles, object)}, "muscles is a pickled array"),
        ({"unit_ids": [1, 2, 3, 3]}, "'3' occurs twice"),
        ({"bin_size_s": 20}, "not milliseconds"),
        ({"bin_size_s": np.nan}, "above 0"),
        ({"bin_size_s": "20ms"}, "one number of seconds"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, changes, message):
    with pytest.raises(InputError, match=f"day.npz: .*{message}"):
        read_recording(save(tmp_path / "day.npz", **changes))


def test_zarr_is_blosc_zstd_and_a_changed_or_lost_chunk_is_noticed(tmp_path):
    path = tmp_path / "day.zarr"
    write_recording(path, DAY)
    assert zarr.open_group(path)["emg"].compressors[0].to_dict()["configuration"]["cname"] == "zstd"
    chunk = path / "emg" / "c" / "0" / "0"
    chunk.write_bytes(chunk.read_bytes()[:-9] + bytes(9))
    with pytest.raises(InputError, match="damaged"):
        read_recording(path)
    chunk.unlink()
    with pytest.raises(InputError, match="Part of emg is missing"):
        read_recording(path)


@pytest.mark.parametrize(
    ("name", "owner", "step"), [("a.npz", np, "savez_compressed"), ("a.zarr", zarr.Group, "create_array")]
)
def test_a_failed_or_unasked_write_keeps_the_old_file(tmp_path, monkeypatch, name, owner, step):
    def full_disk(*arguments, **options):
        raise OSError("no space left")

    write_recording(tmp_path / name, DAY)
    with pytest.raises(InputError, match="exists already"):
        write_recording(tmp_path / name, DAY[:5])
    monkeypatch.setattr(owner, step, full_disk)
    with pytest.raises(OSError, match="no space"):
        write_recording(tmp_path / name, DAY[:5], overwrite=True)
    assert_same_recording(read_recording(tmp_path / name), DAY)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_folder_that_is_not_zarr_is_never_replaced(tmp_path):
    kept = save(tmp_path / "days.zarr" / "day.npz")
    with pytest.raises(InputError, match="not a Zarr store"):
        write_recording(kept.parent, DAY, overwrite=True)
    assert kept.exists()


@pytest.mark.parametrize(("name", "package"), [("day.nwb", "pynwb"), ("day.zarr", "zarr")])
def test_a_missing_package_names_the_extra(tmp_path, monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, package, None)
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=rf"needs {package}.*cortexserve\[nwb\]"):
        read_recording(tmp_path / name)


def test_reading_npz_loads_nothing_heavy(tmp_path):
    code = (
        "import sys; from cortexserve.recording import read_recording; read_recording(sys.argv[1]); "
        "print({'scipy', 'pynwb', 'h5py', 'zarr', 'torch', 'pandas'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, save(tmp_path / "day.npz")]
    assert subprocess.check_output(command, text=True, cwd=Path(__file__).parents[3]).strip() == "set()"


def test_match_names():
    assert match_names(["ecu", " FCR", "extra"], ["FCR", "APL", "ECU"]).tolist() == [1, -1, 0]
    with pytest.raises(InputError, match="occurs twice"):
        match_names(["FCR"], ["ECU", "ecu"])


@given(st.permutations(range(4)), st.permutations(range(3)))
def test_columns_follow_the_first_recording(folder, units, muscles):
    shuffled = save(
        folder / "shuffled.npz",
        spikes=DAY.spikes[:, units],
        unit_ids=[DAY.unit_ids[unit] for unit in units],
        emg=DAY.emg[:, muscles],
        muscles=[DAY.muscles[muscle].upper() for muscle in muscles],
    )
    assert_same_recording(read_recordings([save(folder / "first.npz", emg=DAY.emg + 1), shuffled])[1], DAY)
    assert [one.name for one in read_recordings([save(folder / "first.npz"), shuffled])] == ["first"]


def test_days_keep_their_own_muscles_and_need_none(tmp_path):
    save(tmp_path / "a.npz", emg=DAY.emg[:, :2], muscles=["FCR", "ECU"])
    save(tmp_path / "b.npz", emg=DAY.emg[:, 1:], muscles=["APL", "fcr"])
    write_recording(tmp_path / "c.zarr", read_recording(save(tmp_path / "c.npz", emg=None, muscles=None)))
    first, second, third = read_recordings([tmp_path])
    assert first.muscles == third.muscles == ("FCR", "ECU", "APL") and not third.labelled
    np.testing.assert_array_equal(first.emg, DAY.emg * [1, 1, np.nan])
    np.testing.assert_array_equal(second.emg, DAY.emg[:, [2, 0, 1]] * [1, np.nan, 1])
    with pytest.raises(InputError, match="No recording has the muscles EDC"):
        read_recordings([tmp_path], muscles=["FCR", "EDC"])


def test_a_unit_that_a_day_lacks_is_silent_and_none_is_lost(tmp_path, caplog):
    save(tmp_path / "a.npz")
    save(tmp_path / "b.npz", unit_ids=["e9", "e1", "e2", "e3"])
    save(tmp_path / "c.npz", unit_ids=None, emg=-DAY.emg)
    first, second, third = read_recordings([tmp_path])
    padded = np.pad(DAY.spikes, [(0, 0), (0, 1)])
    assert_same_recording(first, replace(DAY, spikes=padded, unit_ids=("e1", "e2", "e3", "e4", "e9")))
    assert_same_recording(second, replace(first, spikes=padded[:, [1, 2, 3, 4, 0]]))
    assert_same_recording(third, replace(first, emg=-DAY.emg))
    assert "b lacks the units e4" in caplog.text


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"bin_size_s": 0.05}, "b has bins of 0.05 s and a of 0.02 s"),
        ({}, {"unit_ids": ["e1", "x", "y", "z"]}, "share only 1 unit ids"),
        ({}, {"spikes": DAY.spikes[:, :3], "unit_ids": None}, "b has 3 units and a 4"),
        ({"unit_ids": range(4)}, {"spikes": DAY.spikes[:, 1:], "unit_ids": range(3)}, "row numbers"),
    ],
)
def test_recordings_that_do_not_belong_together(tmp_path, first, second, message):
    with pytest.raises(InputError, match=message):
        read_recordings([save(tmp_path / "a.npz", **first), save(tmp_path / "b.npz", **second)])


@pytest.mark.posix
def test_folders_are_searched_at_any_depth_and_each_recording_is_taken_once(tmp_path):
    monday = save(tmp_path / "monday" / "rig.npz")
    save(tmp_path / "week" / "tuesday" / "rig.npz", emg=DAY.emg + 1)
    save(tmp_path / "zoo" / "monday" / "rig.npz", emg=DAY.emg + 2)
    write_recording(tmp_path / "prepared" / "rig.zarr", DAY)
    (tmp_path / "monday" / "._rig.npz").write_text("a resource fork")
    (tmp_path / "same.npz").symlink_to(monday)
    (tmp_path / "week" / "loop").symlink_to(tmp_path)
    found = read_recordings([monday, tmp_path, monday])
    assert [one.name for one in found] == ["monday_rig", "tuesday_rig", "monday_rig_2"]
    assert [round((one.emg - DAY.emg).mean()) for one in found] == [0, 1, 2]


def test_paths_without_recordings(tmp_path):
    (tmp_path / "notes.txt").touch()
    for name, message in [("", "holds no recordings"), ("gone", "no file or"), ("notes.txt", "not a record")]:
        with pytest.raises(InputError, match=message):
            read_recordings([tmp_path / name])


def test_real_recordings(real_data):
    days = read_recordings([real_data / "miller"], for_training=True)
    assert [day.name for day in days] == sorted(file.stem for file in (real_data / "miller").glob("*.npz"))
    assert len(days) >= 10
    for day in days:
        with np.load(real_data / "miller" / f"{day.name}.npz") as file:
            assert np.array_equal(day.spikes, file["spikes"])
            assert np.array_equal(day.emg, file["emg"].astype(np.float32))
            assert (list(day.muscles), day.bin_size_s) == (list(file["muscles"]), 0.05)
