"""A full disk, a database that is down or frozen, and shutting down."""

import http.client
import json
import os
import resource
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import httpx
import numpy as np
import psutil
import pytest
from websockets.exceptions import ConnectionClosed

from cortexserve.simulate.cohorts import simulate_cohort
from cortexserve.wire import limits
from cortexserve.wire.frames import pack_frame, pack_npy, unpack_frame
from tests.support.decoders import UNITS
from tests.support.processes import cap, connect, forked, slow_down, wait_until
from tests.support.streams import (
    SPIKES,
    calibrated,
    decoded,
    exchange,
    is_close,
    offline,
    open_stream,
    post_bins,
    post_calibration,
    refusal,
)

SLOW_BIN = np.full((1, UNITS), 255, np.uint8)
COHORT = simulate_cohort(12, sites=1).vectors


def events(server):
    return [json.loads(line)["event"] for line in server.log.read_text().splitlines()]


@pytest.mark.parametrize("outage", ["stopped", "frozen"])
def test_without_the_database_calibrating_fails_clearly_and_streams_go_on(tmp_path, postgres, outage):
    expected = offline(SPIKES)
    with forked(tmp_path, database=postgres.new_database()) as server, ThreadPoolExecutor() as pool:
        client, other = server.client, connect(server.url)
        calibrated(client, "posted")
        calibrated(client, "socket")
        with other, open_stream(server.url, "socket", "&on_gap=continue") as socket:

            def stream(bins, missed=0):
                start = bins.start + missed
                emg = decoded(client, "posted", SPIKES[bins], start, on_gap="continue")
                assert is_close(emg, expected[bins])
                assert is_close(exchange(socket, start, SPIKES[bins])[0], expected[bins])

            stream(slice(0, 10))
            with getattr(postgres, outage)():
                failing = [
                    pool.submit(post_calibration, other, "socket", 1),
                    pool.submit(other.delete, "/sessions/posted"),
                    pool.submit(post_bins, other, "new", SPIKES[:1]),
                    pool.submit(other.post, "/abide/sites?site=new", content=pack_npy(COHORT)),
                ]
                for first in range(10, 100):
                    stream(slice(first, first + 1))
                for answer in (request.result() for request in failing):
                    assert refusal(answer) == (503, "store_unavailable") and "had no effect" in answer.text
                stream(slice(100, 110), missed=3)
                assert client.get("/readyz").status_code == 200
                assert client.post("/abide/embed", content=pack_npy(COHORT)).status_code == 200
            stream(slice(110, 120), missed=3)
            assert client.get("/sessions/posted/calibration").status_code == 200
            calibrated(client, "socket", 1)
            assert is_close(exchange(socket, 123, SPIKES[:5])[0], offline(SPIKES[:5], 1))
        assert 1 <= events(server).count("database failed") < 10


def test_on_a_full_disk_calibrating_fails_clearly_and_streams_go_on(tmp_path):
    expected = offline(SPIKES[:40])
    with forked(tmp_path) as server:
        client = server.client
        for session in ("running", "later"):
            calibrated(client, session)
        assert is_close(decoded(client, "running", SPIKES[:20], 0), expected[:20])
        cap(server.process, resource.RLIMIT_FSIZE, 4096)  # Less than a page and its journal's header.
        for answer in (
            post_calibration(client, "running", 1),
            post_calibration(client, "new"),
            client.post("/abide/sites?site=new", content=pack_npy(COHORT)),
        ):
            assert refusal(answer) == (503, "store_unavailable") and "had no effect" in answer.text
        assert is_close(decoded(client, "running", SPIKES[20:40], 20), expected[20:])
        assert is_close(decoded(client, "later", SPIKES[:40], 0), expected)
        for worker in workers(server):
            cap(worker, resource.RLIMIT_FSIZE, 1000)
        upload = client.post("/abide/embed", files={"files": ("scans.npy", pack_npy(COHORT))})
        assert refusal(upload) == (503, "unavailable")
        cap(server.process, resource.RLIMIT_FSIZE, None)
        calibrated(client, "later", 2)
    with forked(tmp_path) as server:
        assert is_close(decoded(server.client, "running", SPIKES[:40]), expected)
        assert is_close(decoded(server.client, "later", SPIKES[:40]), offline(SPIKES[:40], 2))
        assert refusal(post_bins(server.client, "new", SPIKES[:1])) == (409, "not_calibrated")


def use_scratch(folder):
    tempfile.tempdir = str(folder)


def workers(server):
    """They are the children of the server's fork server."""
    return [worker for child in psutil.Process(server.process.pid).children() for worker in child.children()]


def hold_an_upload(server, folder):
    """Send an upload, and stop its worker while the files are on disk. Returns the socket and that worker."""
    worker = max(workers(server), key=lambda one: (one.create_time(), one.pid))  # decoding's starts first
    files = [("files", (f"sub-{number}.npy", pack_npy(COHORT[0]))) for number in range(1000)]
    request = httpx.Request("POST", f"{server.url}/abide/qc", files=files)
    caller = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    caller.request("POST", "/abide/qc", request.read(), dict(request.headers))
    wait_until(lambda: any(names for _, _, names in os.walk(folder) if "sub-0.npy" in names))
    worker.suspend()
    return caller, worker


def uploads(folder):
    return list(folder.glob("cortexserve-upload-*"))


def test_a_killed_worker_costs_its_request_a_503_and_no_stream_notices(tmp_path):
    expected = offline(SPIKES[:30])
    with forked(tmp_path, prepare=partial(use_scratch, tmp_path)) as server:
        calibrated(server.client, "s")
        caller, worker = hold_an_upload(server, tmp_path)
        assert is_close(decoded(server.client, "s", SPIKES[:10], 0), expected[:10])
        worker.kill()
        assert is_close(decoded(server.client, "s", SPIKES[10:20], 10), expected[10:20])
        with closing(caller), caller.getresponse() as answer:
            assert (answer.status, json.load(answer)["code"]) == (503, "worker_lost")
        assert not uploads(tmp_path)
        assert server.client.post("/abide/embed", content=pack_npy(COHORT)).status_code == 200
        assert is_close(decoded(server.client, "s", SPIKES[20:30], 20), expected[20:])


def test_a_caller_that_leaves_ends_its_work_and_its_upload(tmp_path):
    with forked(tmp_path, prepare=partial(use_scratch, tmp_path)) as server:
        caller, worker = hold_an_upload(server, tmp_path)
        caller.close()
        wait_until(lambda: not worker.is_running() and not uploads(tmp_path))
        assert server.client.post("/abide/embed", content=pack_npy(COHORT)).status_code == 200


def test_a_start_removes_a_killed_services_upload_and_not_a_running_ones(tmp_path):
    start = partial(forked, tmp_path, prepare=partial(use_scratch, tmp_path))
    with start() as first:
        caller, worker = hold_an_upload(first, tmp_path)
        with closing(caller), start():
            first.process.kill()
            worker.kill()
            assert list(tmp_path.rglob("sub-0.npy"))
    with start():
        assert not uploads(tmp_path)


def test_no_spike_connectome_or_subject_id_is_left_on_disk(tmp_path):
    with forked(tmp_path, prepare=partial(use_scratch, tmp_path)) as server:
        client = server.client
        calibrated(client, "s")
        decoded(client, "s", SPIKES[:500])
        body = {"vectors": COHORT.tolist(), "ids": [f"sub-private{n}" for n in range(12)], "site": "clinic"}
        assert client.post("/abide/sites", json=body).status_code == 200
        assert client.post("/abide/qc", json=body).status_code == 200
        for content, status in ((pack_npy(COHORT), 200), (b"damaged", 422)):
            answer = client.post("/abide/embed", files={"files": ("sub-private.npy", content)})
            assert answer.status_code == status
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.name for path in files} == {"test.db", server.log.name}
    written = b"".join(path.read_bytes() for path in files)
    assert b"clinic" in written and b"sub-private" not in written
    for row in [*SPIKES[:500:50], *COHORT[:, :4]]:
        forms = [row.astype(dtype).tobytes() for dtype in (row.dtype, "f4", "f8")]
        forms += [json.dumps(row.tolist(), separators=(comma, ":"))[1:-1].encode() for comma in (",", ", ")]
        assert not any(form in written for form in forms)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_shutdown_finishes_accepted_work(tmp_path, number):
    with forked(tmp_path, "--max-lag-s", 60, prepare=partial(slow_down, 0.1)) as server:
        client = server.client
        for session in ("posted", "socket"):
            calibrated(client, session)
        with open_stream(server.url, "socket") as socket, ThreadPoolExecutor() as pool:
            posted = pool.submit(decoded, client, "posted", SLOW_BIN)
            for start in range(5):
                socket.send(pack_frame(start, SLOW_BIN))
            wait_until(lambda: client.get("/sessions/socket").json()["next"] > 0)
            os.kill(server.process.pid, number)
            frames = []
            with pytest.raises(ConnectionClosed) as closed:
                while True:
                    frames.append(socket.recv(60))
        expected = offline(SLOW_BIN.repeat(5, axis=0))
        assert is_close([unpack_frame(frame, "<f4")[1] for frame in frames if type(frame) is bytes], expected)
        assert closed.value.rcvd.code == 1012 and is_close(posted.result(), expected[:1])
        server.process.join(60)
        assert server.process.exitcode in (0, -number)
        assert "Application shutdown complete." in events(server)


def stick_and_hurry():
    slow_down(3600)
    limits.SHUTDOWN_S = 3


def test_a_shutdown_ends_even_if_the_decoder_is_stuck(tmp_path):
    with forked(tmp_path, prepare=stick_and_hurry) as server, ThreadPoolExecutor() as pool:
        calibrated(server.client, "s")
        stuck = pool.submit(post_bins, server.client, "s", SLOW_BIN)
        wait_until(lambda: server.client.get("/readyz").status_code == 503)
        # After Ctrl-C, Python would wait for its threads for ever.
        os.kill(server.process.pid, signal.SIGINT)
        assert refusal(stuck.result()) == (503, "unavailable")
        server.process.join(60)
        assert server.process.exitcode == 1
        with pytest.raises(httpx.ConnectError):
            server.client.get("/healthz")
