import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from cortexserve import (
    AuthenticationError,
    Client,
    ConflictError,
    CortexServeError,
    InputError,
    LimitError,
    NotFoundError,
    UnavailableError,
)
from cortexserve.client import cohorts
from cortexserve.client import session as sessions
from cortexserve.wire import limits
from cortexserve.wire.decoding import Window
from models.emg.calibration.matching import MAX_MUSCLES, MAX_UNITS
from models.emg.scores import r2
from tests.support.client import FIRST, KEY, calibrated, shared_service
from tests.support.decoders import BIN_SIZE_S, UNITS, calibrate, day, decode, tiny_decoder
from tests.support.service import ROOT, free_port

REST = day().spikes[FIRST:]


def expected(spikes, windows=None):
    """The decoder's own output, with no service or client in between."""
    decoder, windows = tiny_decoder("linear"), windows or [Window(day().spikes[:FIRST], day().emg[:FIRST])]
    return decode(decoder, calibrate(decoder, windows, bin_size_s=BIN_SIZE_S)[0], spikes)


def test_steps_give_the_decoders_own_output(client, name):
    session = calibrated(client.session(name))
    emg = [session.step(counts) for counts in REST[:50].astype(int).tolist()]
    assert_allclose(emg, expected(REST[:50]), atol=1e-4)
    assert emg[0].dtype == np.float32 and emg[0].flags.writeable
    assert (session.muscles, session.units, session.bin_size_s) == (day().muscles, UNITS, BIN_SIZE_S)
    assert session.info()["next"] == 50 and session.recoveries == 0


@settings(max_examples=8)
@given(st.lists(st.tuples(st.booleans(), st.integers(1, 200)), min_size=1, max_size=5))
def test_steps_and_bulk_mix_in_any_cuts(cuts):
    with Client(shared_service().url, KEY) as client:
        session, first, parts = calibrated(client.session("cuts")), 0, []
        session.reset()
        for live, bins in cuts:
            parts.append((session.step if live else session.decode)(REST[first : first + bins]))
            first += bins
    assert_allclose(np.concatenate(parts), expected(REST[:first]), atol=1e-4)
    assert session.recoveries == 0


def test_bulk_goes_in_chunks(client, name, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_CHUNK_BINS", 300)
    chunks = []
    emg = calibrated(client.session(name)).decode(np.asfortranarray(REST), chunks.append)
    assert_allclose(emg, expected(REST), atol=1e-4)
    assert sum(chunks) == len(REST) and max(chunks) <= 300


def test_the_clients_limits_are_within_the_services():
    assert sessions.MAX_CHUNK_BINS * MAX_UNITS < limits.BINARY_BYTES
    assert sessions.MAX_CHUNK_BINS * MAX_MUSCLES <= limits.DECODE_VALUES
    assert limits.REPEAT_BINS * MAX_UNITS < limits.FRAME_BYTES
    assert min(limits.BINARY_BYTES, limits.UNPACKED_BYTES) > cohorts.UPLOAD_BYTES


def test_trials_masks_and_missing_emg_reach_the_fit(client, name):
    emg = day().emg[:FIRST].copy()
    emg[10:40, 1] = np.nan
    trials = [np.split(part, [300]) for part in (day().spikes[:FIRST], emg, np.arange(FIRST) % 10 > 0)]
    session = client.session(name)
    report = session.calibrate(*trials[:2], mask=trials[2], bin_size_s=np.float64(BIN_SIZE_S))
    assert report.bins == 720
    windows = [Window(*trial) for trial in zip(*trials, strict=True)]
    assert_allclose(session.decode(REST[:40]), expected(REST[:40], windows), atol=1e-3)


def test_a_calibration_that_is_not_applied_raises_and_keeps_the_old_one(client, name):
    session = calibrated(client.session(name))
    noise = np.random.default_rng(0).random((FIRST, 3)) + np.arange(FIRST)[:, None] / 100
    with pytest.raises(InputError, match="not applied") as caught:
        session.calibrate(day().spikes[:FIRST], noise, bin_size_s=BIN_SIZE_S)
    assert caught.value.code == "calibration_not_applied" and caught.value.fields["r2_after"] <= 0
    assert_allclose(session.decode(REST[:5]), expected(REST[:5]), atol=1e-4)


def test_spike_times_and_raw_emg(client, name):
    recording, rate_hz, clock_s = day(), 1000, 100.0
    # Row k is at k × the bin size, and pairs with the spikes of the bin that ends then.
    middles = clock_s + (np.arange(len(recording)) - 0.5) * BIN_SIZE_S
    times = [np.repeat(middles, counts) for counts in recording.spikes.T]
    strength = np.roll(recording.emg[:FIRST].repeat(50, axis=0), -25, axis=0)
    raw = strength * np.random.default_rng(0).standard_normal(strength.shape)
    session = client.session(name)
    with pytest.raises(ConflictError, match="give bin_size_s"):
        session.calibrate_raw(times, raw, rate_hz, start_s=clock_s)
    session.calibrate_raw(times, raw, rate_hz, start_s=clock_s, bin_size_s=BIN_SIZE_S)

    start_s = clock_s + (FIRST - 1) * BIN_SIZE_S
    emg = session.decode_times(times, len(REST) * BIN_SIZE_S, start_s=start_s)
    scale = recording.emg[FIRST:].mean() / emg.mean()
    assert r2(recording.emg[FIRST:], emg * scale) > 0.5
    session.reset()
    live = [session.step_times(times, start_s + row * BIN_SIZE_S) for row in range(10)]
    assert_allclose(live, emg[:10], atol=1e-4)


def test_a_spike_on_a_bins_edge_counts_once(client, name):
    session, times = calibrated(client.session(name)), [[BIN_SIZE_S]] + [[]] * (UNITS - 1)
    counts = np.zeros((2, UNITS), np.uint8)
    counts[1, 0] = 1
    assert_allclose([session.step_times(times, at) for at in (0, BIN_SIZE_S)], expected(counts), atol=1e-4)


def test_a_calibration_moves_by_file(client, name, tmp_path):
    source, path = calibrated(client.session(name)), tmp_path / "monday.calibration"
    source.export_calibration(path)
    with pytest.raises(InputError, match="exists already"):
        source.export_calibration(path)
    source.delete()
    with pytest.raises(NotFoundError):
        source.info()
    source.import_calibration(path)
    assert_allclose(source.step(REST[:5]), expected(REST[:5]), atol=1e-4)


def test_recalibrating_with_other_units_in_mid_stream(client, name):
    session = calibrated(client.session(name))
    session.step(REST[0])
    fewer = Window(day().spikes[:FIRST, :12], day().emg[:FIRST, :2])
    client.session(name).calibrate(fewer.spikes, fewer.emg, bin_size_s=BIN_SIZE_S)
    assert_allclose(session.step(REST[:4, :12]), expected(REST[:4, :12], [fewer]), atol=1e-3)


@pytest.mark.parametrize("route", ["step", "decode"])
def test_refusals_keep_the_services_code_and_cost_no_bin(client, name, route):
    send = getattr(session := client.session(name), route)
    with pytest.raises(ConflictError) as caught:
        send(REST[:1])
    assert caught.value.code == "not_calibrated"
    calibrated(session)
    send(REST[:1])
    # Flat on the wire, two half bins would pass for one whole one.
    for wrong in (REST[:2, :12], REST[:3].T, -REST[:1].astype(int) - 1, []):
        with pytest.raises(InputError):
            send(wrong)
    assert_allclose(send(REST[1:3]), expected(REST[:3])[1:], atol=1e-4)


def test_bad_arguments(client, name):
    session, spikes = client.session(name), day().spikes[:FIRST]
    for emg in (np.full((FIRST, 2), np.inf), np.ones((5 * FIRST, 2)), "emg", [[1], [1, 2]], 3):
        with pytest.raises(InputError):
            session.calibrate(spikes, emg, bin_size_s=BIN_SIZE_S)
    with pytest.raises(LimitError, match="decode"):
        session.step(spikes)
    for wrong in ("", "..", "a/b", "a\n", "x" * 65):
        with pytest.raises(InputError, match="session id"):
            client.session(wrong)
    for url in ("ftp://127.0.0.1", "http://", "http://127.0.0.1:x", "http://me:secret@127.0.0.1"):
        with pytest.raises(InputError, match="URL") as caught:
            Client(url)
        assert "secret" not in str(caught.value)
    client.close()
    with pytest.raises(InputError, match="closed"):
        session.step(spikes[0])


def test_the_address_and_key_come_from_the_environment(monkeypatch, name):
    monkeypatch.setenv("CORTEXSERVE_URL", f"127.0.0.1:{shared_service().port}/")
    monkeypatch.setenv("CORTEXSERVE_API_KEY", KEY)
    with Client() as client:
        assert_allclose(calibrated(client.session(name)).step(REST[0]), expected(REST[:1])[0], atol=1e-4)
        assert name in [session["session_id"] for session in client.sessions()]
    with Client(api_key="wrong") as client:
        for call in (client.models, lambda: client.session(name).step(REST[0])):
            with pytest.raises(AuthenticationError, match="API key"):
                call()


def test_no_service_and_a_silent_one():
    with Client(f"127.0.0.1:{free_port()}", retry_s=1e6) as client:
        for call in (client.models, lambda: client.session("a", step_timeout_s=1e6).step(REST[0])):
            with pytest.raises(UnavailableError, match="cortexserve serve"):
                call()
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        Client(f"127.0.0.1:{silent.getsockname()[1]}", timeout_s=0.05) as client,
    ):
        for call in (client.models, lambda: client.session("a", step_timeout_s=0.05).step(REST[0])):
            with pytest.raises(UnavailableError) as caught:
                call()
            assert caught.value.code == "timeout"


@pytest.mark.parametrize(("status", "kind"), [(200, CortexServeError), (502, UnavailableError)])
def test_another_programs_answers_stay_in_the_tree(status, kind):
    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(b"<html>\xff")

    with HTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with Client(f"127.0.0.1:{server.server_port}", retry_s=0.05) as client:
            for call in (client.models, lambda: client.session("a", step_timeout_s=0.1).step(REST[0])):
                with pytest.raises(kind):
                    call()
        server.shutdown()


def test_imports_stay_light():
    program = """
import sys, cortexserve.errors
assert not {"httpx", "websockets", "numpy"} & set(sys.modules)
from cortexserve import Client
assert not {"torch", "scipy", "pandas", "pydantic", "app", "models"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
