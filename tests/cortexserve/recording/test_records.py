"""The file of a record and its writer. tests/models/emg/test_record.py has sessions' use of them."""

import errno
import os
import stat
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from cortexserve.errors import InputError
from cortexserve.recording import read_recording, read_recordings, write_recording
from cortexserve.recording.record import writer as writing
from cortexserve.recording.record.events import Began, Bins, Truth
from cortexserve.recording.record.reading import read_record
from cortexserve.recording.record.writer import File, Writer
from tests.support.service import ROOT

BEGAN = Began("rig", "linear", "f", 0.05, 3, None, ("FCR", "ECU"))
SPIKES = np.random.default_rng(0).integers(1, 9, (60, 3), np.uint8)
EMG = np.random.default_rng(1).random((60, 2), np.float32)


def bins(first, end, start=None):
    return Bins(first if start is None else start, 1.5, SPIKES[first:end].tobytes(), EMG[first:end].tobytes())


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def writer(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "WRITE_EVERY_S", 0.02)
    monkeypatch.setattr(writing, "PROMISED_S", 0.1)
    yield (writer := Writer(tmp_path / "records"))
    writer.close()


def written(writer, *events, file=None):
    file = file or File(BEGAN, "rig")
    for event in events:
        writer.add(file, event, 0)
    assert writer.flush()
    return file


def test_it_reads_as_a_recording_with_its_gaps_feedback_and_output(writer, tmp_path):
    feedback = Truth(108, 2.0, (-EMG[8:20]).tobytes()), Truth(100, 3.0, (2 * EMG[:10]).tobytes())
    path = written(writer, bins(0, 10, 100), bins(15, 30, 115), *feedback, bins(30, 31, 2**50)).path
    assert read_record(path).numbers.tolist() == [*range(100, 110), *range(115, 130), 2**50]
    write_recording(tmp_path / "copy.zarr", read_recording(path))
    for day in (read_recording(path), read_recording(tmp_path / "copy.zarr")):
        came = np.r_[:10, 15:30]
        assert np.flatnonzero(day.mask).tolist() == np.flatnonzero(day.observed).tolist() == [*came, 1230]
        np.testing.assert_array_equal(day.spikes[came], SPIKES[came])
        np.testing.assert_array_equal(day.decoded[came], EMG[came])
        np.testing.assert_array_equal(
            day.emg[:30].T, EMG[:30].T * np.repeat([2, -1, np.nan, -1, np.nan], [8, 2, 5, 5, 10])
        )
        assert (day.muscles, day.bin_size_s, day.decoded_by) == (BEGAN.muscles, 0.05, "linear")


def test_cut_or_changed_at_any_byte_it_gives_true_bins_or_an_error(writer, tmp_path):
    file = written(writer, bins(0, 2))
    content, path, lengths = (
        written(writer, bins(2, 4), file=file).path.read_bytes(),
        tmp_path / "x.record",
        set(),
    )
    for at in range(len(content)):
        for damaged in (content[:at], content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]):
            path.write_bytes(damaged)
            try:
                day = read_recording(path)
            except InputError:
                continue
            np.testing.assert_array_equal(day.decoded, EMG[: len(day)])
            lengths.add(len(day))
    assert lengths == {2}
    path.write_bytes(b"")
    assert [len(day) for day in read_recordings([tmp_path])] == [4]


@pytest.mark.posix
def test_files_are_private_and_never_shared_and_may_be_moved_away(writer, tmp_path):
    one, other = (written(writer, bins(0, end), file=File(BEGAN, ".rig", at=0)) for end in (1, 2))
    assert [file.path.name for file in (one, other)] == [
        "19700101T000000Z_.rig.record",
        "19700101T000000Z_.rig_2.record",
    ]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (writer.folder, one.path)] == [0o700, 0o600]
    writer.folder.rename(tmp_path / "archive")
    assert read_record(written(writer, bins(1, 5), file=one).path).numbers.tolist() == [1, 2, 3, 4]


def test_a_full_disk_is_reported_and_loses_nothing_once_it_has_room(writer, monkeypatch, caplog):
    write, room = os.write, [100]

    def small_disk(descriptor, content):
        if threading.current_thread().name != "records":
            return write(descriptor, content)
        if not room[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        room[0] -= (count := write(descriptor, content[: room[0]]))
        return count

    monkeypatch.setattr(os, "write", small_disk)
    writer.add(file := File(BEGAN, "rig"), bins(0, 30), 0)
    assert not writer.flush()
    wait_for(lambda: "No space left on device. New bins wait in memory" in caplog.text)
    room[0] = 10**6
    np.testing.assert_array_equal(read_record(written(writer, bins(30, 60), file=file).path).spikes, SPIKES)
    wait_for(lambda: "caught up, less 0 bins" in caplog.text)
    assert writer.problem() is None and writer.lag_s() == 0


def test_a_folder_that_cannot_be_written_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Records cannot be written in"):
        Writer(tmp_path / "file")


def test_a_kill_loses_no_bin_that_is_two_seconds_old(tmp_path):
    code = """if True:
        import itertools, sys, time
        from cortexserve.recording.record.events import Began, Bins
        from cortexserve.recording.record.writer import File, Writer
        writer, file = Writer(sys.argv[1]), File(Began("rig", "linear", "f", 0.02, 1, None, ("FCR",)), "rig")
        for number in itertools.count():
            writer.add(file, Bins(number, time.time(), b"1", b"1234"), 5)
            print(number, flush=True)
            time.sleep(0.02)
    """
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], cwd=ROOT, stdout=subprocess.PIPE) as rig:
        for _ in range(130):
            rig.stdout.readline()
        rig.kill()
        last = int([129, *rig.stdout][-1])
    numbers = read_record(*tmp_path.glob("*.record")).numbers.tolist()
    assert numbers == list(range(len(numbers))) and last - numbers[-1] <= 100
