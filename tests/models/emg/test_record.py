"""Sessions' records, with no server and in the service."""

import errno
import threading
from dataclasses import replace

import httpx
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cortexserve import Client
from cortexserve.errors import ConflictError, InputError, UnavailableError
from cortexserve.recording import read_recording, read_recordings
from cortexserve.recording.record import writer as writing
from cortexserve.recording.record.reading import read_record
from models.emg import Session, load_decoder
from models.emg.record import reproduce
from tests.support.client import calibrated, in_thread
from tests.support.decoders import BIN_SIZE_S, day, tiny_checkpoint, tiny_decoder
from tests.support.service import free_port

DAY = day(seconds=200.0)


def eventful_day(session):
    """Everything that moves a session's output, in one stream. Gives the numbers, counts and output."""
    numbers, spikes, output = [], [], []

    def decode(counts, bulk=False):
        output.extend(session.decode(counts) if bulk else map(session.step, counts))
        numbers.extend(range(session.next - len(counts), session.next))
        spikes.extend(counts)

    calibrated(session, DAY)
    decode(DAY.spikes[800:830])
    session.skip(7)
    decode(DAY.spikes[837:1200], bulk=True)
    for first in range(1200, 1600, 100):
        decode(DAY.spikes[first : first + 100], bulk=True)
        report = session.feedback(DAY.emg[first : first + 100], learn=True)
    assert report.learned_bins > 0
    session.undo()
    decode(DAY.spikes[1600:1620])
    decode(0 * DAY.spikes[:12])
    decode(DAY.spikes[1632:1650])
    for mode, part in (("add", DAY[2000:2400]), ("replace", DAY[2400:3600])):
        session.calibrate(
            part.spikes, part.emg, bin_size_s=BIN_SIZE_S, muscles=DAY.muscles, mode=mode, force=True
        )
        decode(DAY.spikes[3600:3605])
    session.reset()
    session.decode(DAY.spikes[:40])
    return numbers, spikes, output


def check_records(folder, decoder, numbers, spikes, output):
    streams = [path for path in folder.iterdir() if "calibration" not in path.name]
    after_reset, stream = sorted(streams, key=lambda path: len(read_record(path).numbers))
    record = read_record(stream)
    assert record.numbers.tolist() == numbers and (np.diff(record.times) >= 0).all()
    assert_array_equal(record.spikes, spikes)
    assert_array_equal(record.decoded, output)
    assert_allclose(reproduce(stream, decoder), output, atol=2e-5)
    assert_allclose(reproduce(after_reset, decoder), read_record(after_reset).decoded, atol=2e-5)

    recording = read_recording(stream)
    assert np.flatnonzero(np.isfinite(recording.emg[:, 0])).tolist() == list(range(400, 800))
    assert_array_equal(recording.emg[400:800], DAY.emg[1200:1600])
    assert not recording.mask[30:37].any() and recording.muscles == DAY.muscles
    fitted = {len(one): one for one in read_recordings([folder]) if one.decoded is None}
    for part in (DAY[:800], DAY[2000:2400], DAY[2400:3600]):
        assert_array_equal(fitted[len(part)].spikes, part.spikes)
        assert_array_equal(fitted[len(part)].emg, part.emg)
    return stream


@pytest.mark.parametrize("kind", ["linear", "stream"])
def test_a_record_holds_and_reproduces_the_session(tmp_path, kind):
    decoder = tiny_decoder(kind)
    session = Session(decoder, record=tmp_path)
    happened = eventful_day(session)
    session.close()
    stream = check_records(tmp_path, decoder, *happened)
    with pytest.raises(ConflictError, match="other weights"):
        reproduce(stream, tiny_decoder("stream", seed=1))


def test_the_service_records_every_route_and_says_so(tmp_path):
    source, folder = tiny_checkpoint(tmp_path / "model", "stream"), tmp_path / "records"
    with in_thread(tmp_path, free_port(), decoder=source, record=folder) as url, Client(url) as client:
        happened = eventful_day(session := client.session("rig-1"))
        status = session.info()["record"]
        assert (status["lost_bins"], status["problem"]) == (0, None)
        assert "cortexserve_record_lost_bins 0.0" in httpx.get(f"{url}/metrics").text
    assert "_rig-1" in check_records(folder, load_decoder(source), *happened).name


def test_it_is_off_by_default_and_keeps_no_calibration_that_was_not_applied(tmp_path):
    assert calibrated(Session(tiny_decoder("linear"))).info()["record"] is None
    session = Session(tiny_decoder("linear"), record=tmp_path)
    session.calibrate(DAY.spikes[:800], DAY.emg[:800], bin_size_s=BIN_SIZE_S, dry_run=True)
    with pytest.raises(InputError):
        session.calibrate(
            DAY.spikes[:800], np.random.default_rng(0).permutation(DAY.emg[:800]), bin_size_s=BIN_SIZE_S
        )
    session.close()
    assert not list(tmp_path.iterdir())


def test_a_rigs_own_order_of_units_and_muscles_is_kept_by_name(tmp_path):
    layout = replace(tiny_decoder("stream").uncalibrated.layout, unit_ids=DAY.unit_ids)
    session, parts = (
        Session(tiny_decoder("stream", layout=layout), record=tmp_path),
        [DAY[:500], DAY[600:900]],
    )
    session.calibrate(
        [part.spikes[:, ::-1] for part in parts],
        [part.emg[:, ::-1] for part in parts],
        mask=[np.arange(len(part)) >= 10 for part in parts],
        muscles=DAY.muscles[::-1],
        unit_ids=DAY.unit_ids[::-1],
        force=True,
    )
    session.decode(DAY.spikes[900:920, ::-1])
    session.feedback(DAY.emg[900:920, ::-1], muscles=DAY.muscles[::-1])
    session.close()
    stream, fitted = sorted(map(read_recording, tmp_path.iterdir()), key=len)
    assert stream.unit_ids == fitted.unit_ids == DAY.unit_ids[::-1]
    assert (stream.muscles, fitted.muscles) == (DAY.muscles, DAY.muscles[::-1])
    assert_array_equal(stream.emg, DAY.emg[900:920])
    assert [part.mask.sum() for part in fitted.stretches()] == [490, 290]


@pytest.mark.parametrize("fault", ["stuck", "full"])
def test_bins_go_on_while_the_disk_does_not_and_the_loss_is_told(tmp_path, monkeypatch, fault):
    session, mended = calibrated(Session(tiny_decoder("stream"), record=tmp_path)), threading.Event()
    session.close()
    append = writing.Writer._append

    def bad_disk(writer, file):
        if fault == "full" and not mended.is_set():
            raise OSError(errno.ENOSPC, "No space left on device")
        mended.wait()
        append(writer, file)

    monkeypatch.setattr(writing.Writer, "_append", bad_disk)
    monkeypatch.setattr(writing, "BACKLOG_BYTES", 20_000)
    monkeypatch.setattr(writing.Writer.flush, "__defaults__", (1.0,))
    output = [session.step(counts) for counts in DAY.spikes[:200]]
    with pytest.raises(UnavailableError, match="too slow" if fault == "stuck" else "No space left"):
        session.close()
    status = session.info()["record"]
    assert "left out" in status["problem"] and 100 < status["lost_bins"] < 200

    mended.set()
    assert session.tape.writer.flush(30)
    output += [session.step(counts) for counts in DAY.spikes[200:220]]
    assert session.tape.writer.flush(30)
    status = session.info()["record"]
    path, kept = tmp_path / status["file"], np.r_[: 200 - status["lost_bins"], 200:220]
    assert status["problem"] is None and read_record(path).numbers.tolist() == kept.tolist()
    assert_allclose(reproduce(path, session.decoder), np.array(output)[kept], atol=2e-5)
