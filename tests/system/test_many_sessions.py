"""64 sessions at once, each on an unreliable connection of its own."""

import json
import random
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

from cortexserve.wire.frames import pack_frame
from tests.support.decoders import day, tiny_checkpoint
from tests.support.processes import connect, forked
from tests.support.streams import (
    exchange,
    is_close,
    offline,
    open_stream,
    post_bins,
    post_calibration,
    read_metrics,
)

SESSIONS, STEPS = 64, 25
SIZES = (1, 1, 1, 2, 3, 7, 32, 33, 100)
MISHAPS = ("none", "none", "socket", "retry", "reset", "cut upload", "lost answer", "dropped socket")


def persist(send):
    """An overloaded server refuses with no change of state, so the request is simply sent again."""
    while (answer := send()).status_code == 429:
        pass
    assert answer.status_code == 200, answer.text
    return answer.json()


def hang_up(port, name, spikes, start, whole):
    body = json.dumps({"spikes": spikes.tolist(), "start": start}).encode()
    head = (
        f"POST /decode?session_id={name}&uncalibrated=true HTTP/1.1\r\n"
        f"Host: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", port)) as raw:
        raw.sendall(head.encode() + (body if whole else body[:-5]))
        if whole:
            raw.recv(1)


def run_session(server, number, spikes, expected):
    name, chance, tally, start = f"rig-{number}", random.Random(number), Counter(), 0
    with connect(server.url) as client:
        persist(lambda: post_calibration(client, name, number % 4))
        for _ in range(STEPS):
            mishap = chance.choice(MISHAPS)
            if mishap == "reset":
                start = persist(lambda: client.post(f"/sessions/{name}/reset"))["next"]
            rows = slice(start, start + chance.choice(SIZES))
            send = partial(post_bins, client, name, spikes[rows], start)
            outputs = []
            if mishap in ("cut upload", "lost answer"):
                hang_up(server.port, name, spikes[rows], start, whole=mishap == "lost answer")
            elif mishap == "retry":
                outputs.append(persist(send)["emg"])
            elif mishap == "dropped socket":
                with open_stream(server.url, name) as stream:
                    stream.recv()
                    stream.send(pack_frame(start, spikes[rows]))
                    stream.ping().wait(60)
                    with suppress(OSError):
                        stream.socket.shutdown(socket.SHUT_RDWR)
            elif mishap == "socket":
                with open_stream(server.url, name) as stream:
                    while (answer := exchange(stream, start, spikes[rows]))[0] is None:
                        assert answer[1]["error"]["code"] == "overloaded"
                outputs.append(answer[0])
            for emg in outputs if mishap == "socket" else [*outputs, persist(send)["emg"]]:
                assert is_close(emg, expected[rows]), (name, mishap, rows)
            tally.update({mishap: 1, "bins": rows.stop - start})
            start = rows.stop
        assert client.get(f"/sessions/{name}").json()["next"] == start
    return tally


@pytest.mark.parametrize("kind", ["linear", "stream", "cortexfm"])
def test_every_output_equals_the_offline_one(tmp_path, kind):
    days = [day(number, 150.0).spikes for number in range(4)]
    spikes = [days[number % 4][number:][: STEPS * max(SIZES)] for number in range(SESSIONS)]
    expected = [offline(each, number % 4, kind) for number, each in enumerate(spikes)]
    decoder = tiny_checkpoint(tmp_path / "model", kind)
    with forked(tmp_path, "--decoder", decoder) as server, ThreadPoolExecutor(SESSIONS) as pool:
        tally = sum(pool.map(partial(run_session, server), range(SESSIONS), spikes, expected), Counter())
        metrics = read_metrics(server.client, kind)
        assert '"error"' not in server.log.read_text()
    assert metrics["bins_total"] == tally["bins"]
    assert metrics["batch_size_sum"] > metrics["batch_size_count"]
    print(f"\n{kind}: {dict(tally)}")
