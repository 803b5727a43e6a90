"""Frames through a real server, where those of sessions in step take the short way."""

from contextlib import ExitStack

import numpy as np

from cortexserve.wire.frames import pack_frame, unpack_frame
from tests.support.processes import forked
from tests.support.streams import (
    SPIKES,
    calibrated,
    decoded,
    exchange,
    is_close,
    offline,
    open_stream,
    read_metrics,
)


def answer(socket):
    while isinstance(message := socket.recv(60), str):
        assert '"error"' not in message, message
    return unpack_frame(message, "<f4")


def test_frames_of_many_sessions_in_any_rhythm_are_each_applied_once_and_in_order(tmp_path):
    random, names = np.random.default_rng(0), [f"s{number}" for number in range(8)]
    spikes = {name: SPIKES[10 * number :][:120] for number, name in enumerate(names)}
    with forked(tmp_path) as server, ExitStack() as stack:
        for name in names:
            calibrated(server.client, name)
        sockets = {name: stack.enter_context(open_stream(server.url, name)) for name in names}
        found = {name: [] for name in names}
        for bins in np.split(np.arange(100), np.sort(random.choice(np.arange(1, 100), 60, replace=False))):
            for name, socket in sockets.items():
                for start in bins:
                    socket.send(pack_frame(start, spikes[name][start]))
            for name, socket in sockets.items():
                starts, emg = zip(*(answer(socket) for _ in bins), strict=True)
                assert list(starts) == list(bins)
                found[name] += emg
        assert all(is_close(found[name], offline(spikes[name][:100])) for name in names)
        assert read_metrics(server.client)["bins_total"] == 800

        socket, own = sockets["s0"], spikes["s0"]
        assert is_close(exchange(socket, 99, own[99])[0], offline(own[:100])[99:])
        assert exchange(socket, 100, own[100, 1:])[1]["error"]["code"] == "wrong_width"
        assert exchange(socket, 102, own[102])[1]["error"]["code"] == "start_mismatch"
        assert is_close(decoded(server.client, "s0", own[100:105], 100), offline(own[:105])[100:])
        assert is_close(exchange(socket, 105, own[105])[0], offline(own[:106])[105:])
        assert server.client.get("/sessions/s0?recent=3").json()["recent"]["spikes"] == own[103:106].tolist()
        calibrated(server.client, "s0")
        assert is_close(exchange(socket, 106, own[106])[0], offline(own[106:107]))
