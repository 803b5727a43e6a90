"""Long decoding work beside a real server: lost workers, callers who leave, and answers that nobody reads."""

import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest

from cortexserve.wire import limits
from cortexserve.wire.frames import pack_npy
from tests.support.processes import forked, wait_until
from tests.support.streams import SPIKES, calibrated, decoded, is_close, offline, read_metrics, refusal

LONG = pack_npy(np.resize(SPIKES, (limits.DECODE_BINS, SPIKES.shape[1])))
NPY = {"content-type": "application/x-npy"}


def lower_limits():
    limits.BYTES_IN_FLIGHT, limits.STALLED_ANSWER_S = 12 * limits.MIB, 6


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with forked(tmp_path_factory.mktemp("bulk")) as server:
        yield server


def send(server, session, body, accept="application/x-npy"):
    caller = socket.socket()
    caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    caller.connect(("127.0.0.1", server.port))
    head = f"POST /decode?session_id={session} HTTP/1.1\r\nHost: localhost\r\nAccept: {accept}\r\n"
    caller.sendall(
        f"{head}Content-Type: application/x-npy\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    )
    return caller


def at_work(server, start):
    """Call `start`, and give its result with the worker that then uses the processor."""
    workers = psutil.Process(server.process.pid).children(recursive=True)
    before, started = {worker: worker.cpu_times().user for worker in workers}, start()
    busy = partial(filter, lambda worker: worker.cpu_times().user > before[worker] + 0.3, workers)
    wait_until(lambda: any(busy()))
    return started, next(busy())


def test_a_killed_worker_costs_its_request_alone(server):
    client = server.client
    for name in ("live", "long"):
        calibrated(client, name)
    first = decoded(client, "live", SPIKES[:5], 0)
    with ThreadPoolExecutor() as pool:
        post = partial(pool.submit, client.post, "/decode?session_id=long", content=LONG, headers=NPY)
        request, worker = at_work(server, post)
        worker.kill()
        assert refusal(request.result()) == (503, "worker_lost")
    assert is_close(np.vstack([first, decoded(client, "live", SPIKES[5:9], 5)]), offline(SPIKES[:9]))
    assert is_close(decoded(client, "long", SPIKES[:300], 0), offline(SPIKES[:300]))


def test_a_caller_that_leaves_cancels_its_work(server):
    calibrated(server.client, "left")
    caller, worker = at_work(server, partial(send, server, "left", LONG))
    caller.close()
    wait_until(lambda: not worker.is_running())
    assert is_close(decoded(server.client, "left", SPIKES[:9], 0), offline(SPIKES[:9]))


def test_unread_answers_count_toward_the_limit_and_time_out(tmp_path):
    body = pack_npy(np.resize(SPIKES, (240_000, SPIKES.shape[1])))
    with forked(tmp_path, prepare=lower_limits) as server:
        client = server.client
        calibrated(client, "s")
        with send(server, "s", body, "application/json") as caller:
            assert caller.recv(12) == b"HTTP/1.1 200"
            more = partial(client.post, "/decode?session_id=s", content=pack_npy(SPIKES[:300]), headers=NPY)
            assert refusal(more()) == (429, "overloaded")
            assert len(decoded(client, "s", SPIKES[:1], 240_000)) == 1
            wait_until(lambda: read_metrics(client).get("refusals_total stalled_answer"))
            assert more().is_success
