import time

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cortexserve import Client, ConflictError, UnavailableError
from cortexserve.client import recovery
from models.emg.calibration.files import dump_calibration, load_calibration
from tests.support.client import FIRST, Relay, calibrated, in_thread
from tests.support.decoders import day, tiny_checkpoint, tiny_decoder
from tests.support.service import free_port

REST = day().spikes[FIRST:]
ROUTES = pytest.mark.parametrize("route", ["step", "decode"])


@pytest.fixture
def unbroken(client, name):
    """The output of a session that nothing disturbs."""
    return calibrated(client.session(f"{name}-unbroken")).decode


@pytest.mark.parametrize(
    ("route", "bins", "mark", "recoveries"),
    [
        ("step", 1, b"\x82", 0),
        ("decode", 200, b"cortexserve-fields", 0),
        ("decode", 800, b"cortexserve-fields", 1),
    ],
)
def test_a_lost_answer_does_not_apply_bins_twice(
    relay, relayed, name, unbroken, route, bins, mark, recoveries
):
    session = calibrated(relayed.session(name))
    send, parts = getattr(session, route), []
    parts.append(send(REST[:150]))
    if bins > recovery.REPEAT_BINS:  # the first chunk is short enough to repeat, so lose the second's answer
        parts.append(send(REST[150 : 150 + bins], lambda done: done == 256 and setattr(relay, "lose", mark)))
    else:
        relay.lose = mark
        parts.append(send(REST[150 : 150 + bins]))
    assert relay.lose is None and session.recoveries == recoveries
    assert session.info()["next"] == 150 + bins
    assert_allclose(np.concatenate(parts), unbroken(REST[: 150 + bins]), atol=1e-3)


@ROUTES
@pytest.mark.parametrize("connected", [True, False])
def test_a_lost_state_is_rebuilt_and_reported(
    client, relay, relayed, name, unbroken, caplog, route, connected
):
    session = calibrated(relayed.session(name))
    send, buffer = getattr(session, route), np.empty_like(REST[:10])
    for bins in np.split(REST[:200], 20):
        buffer[:] = bins  # rigs reuse their buffers
        send(buffer)
    client.session(name).reset()
    if not connected:
        relay.cut()
    assert_allclose(send(REST[200:210]), unbroken(REST[:210])[200:], atol=1e-3)
    assert session.recoveries == 1 and "Replayed the last 100 bins" in caplog.text


def test_bins_during_an_outage_are_sent_later(relay, relayed, name, unbroken):
    session = calibrated(relayed.session(name, step_timeout_s=5))
    session.step(REST[:20])
    session._step_timeout_s, relay.down = 0.03, True
    relay.cut()
    for counts in REST[20:23]:
        with pytest.raises(UnavailableError):
            session.step(counts)
    session._step_timeout_s, relay.down = 5, False
    assert_allclose(session.step(REST[23]), unbroken(REST[:24])[23], atol=1e-4)
    assert session.info()["next"] == 24 and session.recoveries == 0


def test_a_silent_connection_is_replaced(relay, relayed, name, unbroken, monkeypatch):
    session = calibrated(relayed.session(name))
    session.step(REST[:5])
    monkeypatch.setattr(recovery, "FIRST_WAIT_S", 0.05)
    relay.frozen, pause = True, recovery.Retries.pause
    monkeypatch.setattr(
        recovery.Retries, "pause", lambda self: setattr(relay, "frozen", False) or pause(self)
    )
    assert_allclose(session.step(REST[5]), unbroken(REST[:6])[5], atol=1e-4)
    assert not relay.frozen


@ROUTES
def test_decoding_carries_on_over_lost_bins(client, name, unbroken, route):
    session, arrived = calibrated(client.session(name)), np.delete(REST[:40], [20, 21, 22], axis=0)
    send, truth = getattr(session, route), unbroken(arrived)
    send(REST[:20])
    session.skip(3)
    assert_allclose(send(REST[23:30]), truth[20:27], atol=1e-4)
    assert session.info()["next"] == 30 and session.recoveries == 0
    client.session(name).reset()
    assert_allclose(send(REST[30:40]), truth[27:], atol=1e-4)
    assert session.info()["next"] == 40 and session.recoveries == 1


@ROUTES
def test_a_second_client_is_noticed(client, name, route):
    first, second = calibrated(client.session(name)), client.session(name)
    getattr(first, route)(REST[:3])
    second.step(REST[3:9])
    with pytest.raises(ConflictError) as caught:
        getattr(first, route)(REST[9:10])
    assert (caught.value.code, caught.value.fields["expected"]) == ("start_mismatch", 9)


@ROUTES
def test_an_old_calibration_stops_new_streams_only(client, name, unbroken, tmp_path, monkeypatch, route):
    session, path, decoder = calibrated(client.session(name)), tmp_path / "old", tiny_decoder("linear")
    send = getattr(session, route)
    send(REST[:10])
    session.export_calibration(path)
    fit = load_calibration(decoder, path.read_bytes())
    path.write_bytes(dump_calibration(decoder, fit._replace(made_at=fit.made_at - 13 * 3600)))
    other = client.session(name)
    other.import_calibration(path)
    other.reset()
    # The replay begins at bin 0, as a new stream would.
    assert_allclose(send(REST[10:12]), unbroken(REST[:12])[10:], atol=1e-4)

    other.reset()
    tomorrow = time.time() + 86400
    monkeypatch.setattr(recovery.time, "time", lambda: tomorrow)
    for _ in range(2):
        with pytest.raises(ConflictError) as caught:
            send(REST[:1])
        assert caught.value.code == "calibration_stale"
        session.skip(5)
    assert getattr(client.session(name, reuse=True), route)(REST[:1]).shape == (1, 3)


def test_drift_is_passed_on(client, name, caplog):
    session = calibrated(client.session(name))
    session.step(REST[:100])
    assert not session.drift.recalibrate
    session.step(0 * REST[:100])
    assert session.drift.recalibrate and session.drift.reason in caplog.text


def test_a_restart_of_a_windowed_checkpoint(tmp_path):
    decoder, port = tiny_checkpoint(tmp_path / "model", "cortexfm"), free_port()
    start = day()[:400]
    with in_thread(tmp_path, port, decoder=decoder) as url:
        client = Client(url)
        session = client.session("rig")
        assert session.bin_size_s == start.bin_size_s and not session.calibrated
        session.calibrate(start.spikes, start.emg, force=True)
        truth = session.decode(REST[:130])
        session.reset()
        session.step(REST[:120])
    with in_thread(tmp_path, port, decoder=decoder), client:
        assert_allclose([session.step(counts) for counts in REST[120:130]], truth[120:], atol=1e-4)
        assert session.recoveries == 1

        # A checkpoint would decode on without its calibration, in other units.
        client.session("rig").delete()
        for send in (session.step, session.step, session.decode):
            with pytest.raises(ConflictError) as caught:
                send(REST[130:131])
            assert caught.value.code == "calibration_lost"


@ROUTES
def test_a_move_to_another_replica_and_back(tmp_path, unbroken, route):
    ports = free_port(), free_port()
    relay, parts = Relay(ports[0]), []
    with in_thread(tmp_path, ports[0]), in_thread(tmp_path, ports[1]), Client(relay.url) as client:
        session = calibrated(client.session("rig"))
        for port, bins in zip([*ports, ports[0]], np.split(REST[:450], 3), strict=True):
            relay.target = port
            relay.cut()
            parts.append(getattr(session, route)(bins))
    relay.close()
    assert_allclose(np.concatenate(parts), unbroken(REST[:450]), atol=1e-3)
    assert session.recoveries == 2
