"""Two replicas behind the shipped nginx file, sharing PostgreSQL."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

from app.store.database import Store
from cortexserve.simulate.cohorts import simulate_cohort
from cortexserve.wire import limits
from cortexserve.wire.frames import NPY_TYPE, pack_npy, unpack_npy
from tests.support.decoders import UNITS
from tests.support.nginx import running_nginx
from tests.support.processes import FORKS, connect, forked, slow_down, wait_until
from tests.support.streams import (
    SPIKES,
    calibrated,
    decoded,
    exchange,
    is_close,
    offline,
    open_stream,
    post_bins,
    read_metrics,
    refusal,
)

KEY = "correct-horse"


@pytest.fixture
def lab(tmp_path, postgres):
    with ExitStack() as stack:
        options = {"database": postgres.new_database(), "key": KEY, "prepare": partial(slow_down, 3600)}

        def start(port=None):
            return stack.enter_context(forked(tmp_path, port=port, **options))

        replicas = [start(), start()]
        proxy = stack.enter_context(running_nginx(tmp_path, [replica.port for replica in replicas]))
        client = stack.enter_context(connect(proxy.url, KEY))
        yield SimpleNamespace(replicas=replicas, proxy=proxy, client=client, start=start)


def sessions_at(replica):
    views = replica.client.get("/sessions").json()["sessions"]
    return {view["session_id"]: view["next"] for view in views if view["in_memory"]}


def home_and_other(lab, session):
    return sorted(lab.replicas, key=lambda replica: session not in sessions_at(replica))


def kill(replica):
    replica.process.kill()
    replica.process.join()


def test_replicas_that_start_together_share_one_schema(postgres):
    url = postgres.new_database()
    starts = [FORKS.Process(target=Store, args=[url]) for _ in range(4)]
    for process in starts:
        process.start()
    for process in starts:
        process.join()
    assert [process.exitcode for process in starts] == [0] * 4
    with closing(Store(url)) as first, closing(Store(url)) as second:
        assert asyncio.run(first.sites.add("model", "clinic", b"first"))
        assert not asyncio.run(second.sites.add("model", "clinic", b"second"))
        assert asyncio.run(second.sites.get("model", "clinic")) == b"first"


def test_query_path_and_socket_of_a_session_all_reach_one_replica(lab):
    names, expected = [f"rig-{number}.A_b" for number in range(24)], offline(SPIKES[:30])
    for name in names:
        calibrated(lab.client, name)
        assert is_close(decoded(lab.client, name, SPIKES[:10], 0), expected[:10])
        with open_stream(lab.proxy.url, name, key=KEY, origin=lab.proxy.url) as stream:
            emg, notes = exchange(stream, 10, SPIKES[10:30])
        assert notes["ready"]["next"] == 10 and is_close(emg, expected[10:])
        assert lab.client.get(f"/sessions/{name}").json()["next"] == 30
        assert lab.client.post(f"/sessions/{name}/reset").json()["next"] == 0
        answer = lab.client.post(f"/decode?start=0&session_id={name}", content=pack_npy(SPIKES[:30]))
        assert is_close(unpack_npy(answer.content), expected)
    first, second = map(sessions_at, lab.replicas)
    assert first and second and sorted([*first, *second]) == sorted(names)


def test_a_killed_replicas_sessions_go_on_with_their_calibration(lab):
    names = [f"rig-{number}" for number in range(24)]
    for number, name in enumerate(names):
        calibrated(lab.client, name, number % 3)
        decoded(lab.client, name, SPIKES[:10], 0)
    home, other = home_and_other(lab, names[0])
    moved, rest = sessions_at(home), SPIKES[10:20]
    with open_stream(lab.proxy.url, names[0], key=KEY) as stream:
        stream.recv()
        kill(home)
        with pytest.raises(ConnectionClosed):
            exchange(stream, 10, rest)
    with open_stream(lab.proxy.url, names[0], "&on_gap=continue", key=KEY) as stream:
        emg, notes = exchange(stream, 10, rest)
    assert (notes["ready"]["next"], notes["gap"]["missed"]) == (0, 10) and is_close(emg, offline(rest))
    for number, name in enumerate(names[1:], 1):
        answer, expected = post_bins(lab.client, name, rest, 10), offline(SPIKES[:20], number % 3)
        if name in moved:
            assert refusal(answer) == (409, "start_mismatch") and answer.json()["expected"] == 0
            assert is_close(decoded(lab.client, name, SPIKES[:20], 0), expected)
        else:
            assert is_close(answer.json()["emg"], expected[10:])
    assert sessions_at(other) == dict.fromkeys(names, 20)
    assert json.loads(lab.proxy.log.read_text().splitlines()[-1])["event"] == "replica failed"


def test_a_stream_that_stays_behind_takes_up_a_calibration_made_elsewhere(lab):
    """The socket moved when its replica died. That one is back, and takes the session's other requests."""
    calibrated(lab.client, "rig")
    home, _ = home_and_other(lab, "rig")
    kill(home)
    with open_stream(lab.proxy.url, "rig", key=KEY) as stream:
        assert is_close(exchange(stream, 0, SPIKES[:5])[0], offline(SPIKES[:5]))
        home = lab.start(home.port)
        starts = count(5, 5)

        def next_frame():
            return exchange(stream, next(starts), SPIKES[:5])

        # The news travels beside the acknowledgement, so on a busy machine a frame can overtake it.
        for number in (1, 2, 0):
            calibrated(home.client, "rig", number)
            wait_until(lambda number=number: is_close(next_frame()[0], offline(SPIKES[:5], number)), 3)
        home.client.delete("/sessions/rig").raise_for_status()
        wait_until(lambda: next_frame()[1].get("error", {}).get("code") == "not_calibrated", 3)


def test_a_session_that_comes_back_never_gets_a_replaced_calibration(lab, postgres):
    """The database restarts in between, so no replica hears of the change."""
    first, second = (replica.client for replica in lab.replicas)
    calibrated(first, "rig")
    decoded(first, "rig", SPIKES[:10], 0)
    with postgres.stopped():
        pass
    calibrated(second, "rig", 1)
    decoded(second, "rig", SPIKES[10:20], 10, on_gap="continue")
    assert refusal(post_bins(first, "rig", SPIKES[20:30], 20)) == (409, "start_mismatch")
    assert is_close(decoded(first, "rig", SPIKES[20:30], 20, on_gap="continue"), offline(SPIKES[20:30], 1))


def test_a_request_that_may_have_been_applied_is_not_sent_again(lab):
    calibrated(lab.client, "rig")
    home, other = home_and_other(lab, "rig")
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(post_bins, lab.client, "rig", np.full((1, UNITS), 255))
        wait_until(lambda: home.client.get("/readyz").status_code == 503)
        kill(home)
        assert refusal(stuck.result()) == (503, "unavailable")
    assert sessions_at(other) == {} and read_metrics(other.client)["bins_total"] == 0


def test_a_site_stored_at_one_replica_counts_at_the_other(lab):
    first, second = (replica.client for replica in lab.replicas)
    body = pack_npy(simulate_cohort(12, sites=1).vectors)
    plain = second.post("/abide/embed?site=clinic", content=body).content
    first.post("/abide/sites?site=clinic", content=body).raise_for_status()
    here, there = (
        client.post("/abide/embed?site=clinic", content=body).content for client in (first, second)
    )
    assert here == there != plain


def test_the_proxy_keeps_the_services_guards_and_errors(lab):
    client, url = lab.client, lab.proxy.url
    assert client.get("/sessions", headers={"origin": url}).status_code == 200
    assert refusal(client.get("/sessions", headers={"origin": "http://127.0.0.1"})) == (403, "cross_origin")
    assert refusal(client.get("/sessions", headers={"authorization": ""})) == (401, "unauthorized")
    assert refusal(client.request("TRACE", "/")) == (405, "invalid_input")
    assert refusal(client.get("/", headers={"long": "x" * 70_000})) == (400, "invalid_input")

    # At its limit a body reaches the service, which finds that it is no array.
    headers = {"content-type": NPY_TYPE}
    at_limit = pack_npy(SPIKES).ljust(limits.BINARY_BYTES)
    assert refusal(client.post("/decode?session_id=s", content=at_limit, headers=headers)) == (422, "bad_npy")
    with socket.create_connection(("127.0.0.1", lab.proxy.port)) as raw:
        raw.sendall(b"POST /decode HTTP/1.1\r\nHost: rig\r\nContent-Length: %d\r\n\r\n" % (len(at_limit) + 1))
        head, _, body = raw.recv(4096).partition(b"\r\n\r\n")
    assert b" 413 " in head and json.loads(body)["code"] == "too_large"

    for replica in lab.replicas:
        kill(replica)
    assert refusal(client.post("/abide/embed?site=private", content=b"{}")) == (503, "unavailable")
    assert "private" not in lab.proxy.log.read_text()
