"""Frames through a real server, where those of sessions in step take the short way."""

import asyncio
import time
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from websockets.frames import Frame, Opcode

from app.decoding.express import AT_ONCE
from app.decoding.queries import LiveQuery
from cortexserve.simulate.recordings import simulate_recording
from cortexserve.wire.frames import pack_frame, unpack_frame
from models.emg import Session, load_decoder
from tests.support.processes import forked
from tests.support.service import calibration_body, in_process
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
        assert is_close(
            exchange(socket, 107, SPIKES[:400])[0], offline(np.r_[own[106:107], SPIKES[:400]])[1:]
        )


def masked(payload, opcode=Opcode.BINARY, fin=True):
    return Frame(opcode, payload, fin).serialize(mask=True)


@pytest.mark.parametrize("units", [12, 117, 118, 300])
def test_frames_mean_the_same_however_the_network_cuts_them(tmp_path, units):
    """117 units make the longest payload whose length takes one byte."""
    day = simulate_recording(seconds=25, units=units, muscles=40)
    local = Session(load_decoder("linear"))
    local.calibrate(day.spikes, day.emg, bin_size_s=day.bin_size_s, force=True)
    frames = [pack_frame(start, counts) for start, counts in enumerate(day.spikes[:12])]
    whole = list(map(masked, frames))
    # With a mask of zeros, the end of this frame looks like a whole frame by itself.
    inner = b"\x82\x82" + bytes(6)
    frames[8] = frames[8][: -len(inner)] + inner
    disguised = whole[8][: -len(frames[8]) - 4] + bytes(4) + frames[8]
    pieces = [
        *whole[:2],
        *(whole[2][:1], whole[2][1:7], whole[2][7:]),
        whole[3] + whole[4] + whole[5][:9],
        whole[5][9:],
        masked(frames[6][:10], fin=False),
        masked(b"", Opcode.PING),
        masked(frames[6][10:], Opcode.CONT),
        whole[7],
        *(disguised[: -len(inner)], inner),
        *whole[9:],
    ]
    with forked(tmp_path) as server:
        server.client.post("/calibrate?session_id=s&force=true", json=calibration_body(day))
        with open_stream(server.url, "s") as socket:
            for piece in pieces:
                socket.socket.sendall(piece)
                time.sleep(0.01)
            starts, emg = zip(*(answer(socket) for _ in frames), strict=True)
    assert starts == tuple(range(12))
    assert is_close(emg, local.decode([unpack_frame(frame, "u1")[1] for frame in frames]))


@pytest.mark.parametrize("broken", [None, "calibration", "fading"])
def test_a_turn_answers_each_bin_or_hands_it_back_untouched(tmp_path, broken):
    names, told = [f"s{number}" for number in range(AT_ONCE + 3)], {}
    with in_process(tmp_path) as client:
        calibrated(client, "first")
        exported, service = client.get("/sessions/first/calibration").content, client.app.state.service
        for number, name in enumerate(names):
            client.put(f"/sessions/{name}/calibration", content=exported)
            decoded(client, name, SPIKES[number : number + 1], 0)
        state = service.sessions.here["s5"].session.state
        overflowing = replace(state.calibration.readout, bias=state.calibration.readout.bias + np.inf)
        if broken == "calibration":
            state.calibration = replace(state.calibration, readout=overflowing)
        elif broken == "fading":
            state.fading = ((overflowing, 5),)

        async def turn():
            for number, name in enumerate(names):
                bin_ = LiveQuery(session_id=name), SPIKES[number + 1], 1, time.perf_counter()
                assert service.express.offer(bin_, lambda _, answer, name=name: told.update({name: answer}))
            assert not service.express.offer(bin_, None)
            await asyncio.sleep(0)

        client.portal.call(turn)
        assert list(told) == names and told[names[-1]] and (told["s5"] is None) == bool(broken)
        state.fading = ()
        for number, name in enumerate(names):
            if name == "s5" and broken == "calibration":
                assert refusal(post_bins(client, name, SPIKES[6:7], 1))[1] == "not_finite"
                continue
            emg = told[name].emg if told[name] else decoded(client, name, SPIKES[number + 1][None], 1)
            assert is_close(emg, offline(SPIKES[number : number + 2])[1:])
