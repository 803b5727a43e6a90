import json
import struct
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from cortexserve.client.recovery import Sender
from cortexserve.errors import UnavailableError
from tests.support.decoders import UNITS, day
from tests.support.service import calibration_body

SPIKES = day().spikes[600:800]


def frame(start, spikes):
    return struct.pack("<Q", start) + spikes.tobytes()


def read(socket):
    """The text frames up to the next binary one, and that one's start and EMG."""
    texts = []
    while "bytes" not in (message := socket.receive()):
        texts.append(json.loads(message["text"]))
    return texts, struct.unpack_from("<Q", message["bytes"])[0], np.frombuffer(message["bytes"][8:], "<f4")


def test_frames_go_on_from_http_and_equal_the_offline_output(rig):
    expected = rig.open("a")(SPIKES)
    rig.client.post("/decode?session_id=a", json={"spikes": SPIKES[:10].tolist()})
    cuts = [(10, 11), (11, 12), (12, 20), (20, 200)]
    with rig.client.websocket_connect("/decode/stream?session_id=a") as socket:
        hello = {
            "units": UNITS,
            "muscles": list(day().muscles),
            "bin_size_s": 0.05,
            "next": 10,
            "calibrated": True,
        }
        assert socket.receive_json().items() >= {"type": "ready", **hello}.items()
        for first, end in cuts:
            socket.send_bytes(frame(first, SPIKES[first:end]))
        for first, end in cuts:
            _, start, emg = read(socket)
            assert start == first
            np.testing.assert_allclose(emg, expected[first:end].ravel(), atol=1e-4)


def test_errors_leave_the_socket_open_and_create_no_session(client):
    with client.websocket_connect("/decode/stream?session_id=a&uncalibrated=true") as socket:
        socket.receive_json()
        bad = {
            b"abc": "bad_frame",
            frame(0, SPIKES[0, 1:]): "wrong_width",
            frame(4, SPIKES[0]): "start_mismatch",
        }
        for data, code in bad.items():
            socket.send_bytes(data)
            assert socket.receive_json()["code"] == code
        socket.send_text("[1]")
        assert socket.receive_json()["code"] == "bad_frame"
        assert client.get("/sessions").json() == {"sessions": []}
        answers = []
        for _ in range(2):
            socket.send_bytes(frame(0, SPIKES[0]))
            answers.append(read(socket)[2].tolist())
        assert answers[0] == answers[1] and client.get("/sessions/a").json()["next"] == 1


def test_gaps_and_changes_come_as_text_before_their_answer(client):
    with client.websocket_connect("/decode/stream?session_id=a&uncalibrated=true&on_gap=continue") as socket:
        socket.receive_json()
        socket.send_bytes(frame(3, SPIKES[0]))
        assert read(socket)[0] == [{"type": "gap", "start": 3, "missed": 3}]
        client.post("/calibrate?session_id=a&force=true", json=calibration_body(day()[:600]))
        socket.send_bytes(frame(4, SPIKES[1]))
        assert [text["calibrated"] for text in read(socket)[0]] == [True]
        socket.send_bytes(frame(5, 0 * SPIKES))
        assert [text["drift"]["recalibrate"] for text in read(socket)[0]] == [True]


@pytest.fixture
def in_a_thread(monkeypatch):
    monkeypatch.setattr("app.decoding.runner.ON_LOOP_UNDER_S", 0)


def test_a_backlog_is_refused_at_once(in_a_thread, client, monkeypatch):
    runner, free = client.app.state.service.sessions.runner(None), threading.Event()
    advance = runner.decoder.advance
    monkeypatch.setattr(runner.decoder, "advance", lambda *arguments: free.wait(30) and advance(*arguments))
    monkeypatch.setattr(runner, "step_s", 0.1)
    with client.websocket_connect("/decode/stream?session_id=a&uncalibrated=true") as socket:
        socket.receive_json()
        for number in range(10):
            socket.send_bytes(frame(200 * number, SPIKES))
        refusal = socket.receive_json()
        free.set()
        assert refusal["code"] == "overloaded"
        starts = [read(socket)[1] for _ in range(refusal["start"] // 200)]
        assert starts == list(range(0, refusal["start"], 200))


def test_an_error_frame_has_the_status_that_http_would_give(client, monkeypatch):
    async def down(session):
        raise UnavailableError("The database is down.", "store_unavailable")

    with client.websocket_connect("/decode/stream?session_id=a&uncalibrated=true") as socket:
        socket.receive_json()
        monkeypatch.setattr(client.app.state.service.sessions.calibrations, "get", down)
        socket.send_bytes(frame(0, SPIKES[0]))
        sender = Sender(None, {"session_id": "a"}, reuse=False, uncalibrated=True)
        sender._socket = SimpleNamespace(exchange=lambda *_: socket.receive_json())
        with pytest.raises(UnavailableError, match="database is down"):
            sender._exchange("socket", 0, SPIKES[:1], 0)
