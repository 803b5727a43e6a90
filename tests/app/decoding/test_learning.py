"""History, undo and feedback through the service, and the footing that it decodes on."""

import json

import numpy as np
import pytest

from cortexserve.wire.frames import pack_frame
from models.emg import Session, load_decoder
from tests.support.decoders import BIN_SIZE_S, day, tiny_checkpoint
from tests.support.service import calibration_body, in_process
from tests.support.streams import decoded, post_bins, refusal

FIRST, LIVE = day()[:1200], day()[1200:]


def calibrate(client, part=FIRST, query=""):
    return client.post(f"/calibrate?session_id=a{query}", json=calibration_body(part)).json()


def history(client):
    return [
        (entry["action"], entry["bins"])
        for entry in client.get("/sessions/a/calibrations").json()["calibrations"]
    ]


def test_learning_equals_the_librarys_survives_a_restart_and_can_be_undone(tmp_path):
    own, emg = Session(load_decoder("linear")), LIVE.emg.astype(float) * 1.5
    own.calibrate(FIRST.spikes, FIRST.emg, bin_size_s=BIN_SIZE_S)
    with in_process(tmp_path) as client:
        calibrate(client)
        for start in range(0, 300, 50):
            bins = slice(start, start + 50)
            np.testing.assert_allclose(
                decoded(client, "a", LIVE.spikes[bins]), own.decode(LIVE.spikes[bins]), atol=1e-4
            )
            body = {"start": start, "emg": emg[bins].tolist()}
            answer = client.post("/feedback?session_id=a&learn=true", json=body).json()
            assert answer["r2_live"] == pytest.approx(own.feedback(emg[bins], learn=True).r2_live, abs=1e-4)
        decoded(client, "a", LIVE.spikes[300:301])
        view = client.get("/sessions/a?recent=2").json()
        assert view["recent"]["true_emg"] == [pytest.approx(emg[299]), [None] * 3]
        assert view["r2_live"] == answer["r2_live"]
    with in_process(tmp_path) as client:
        assert history(client) == [("learned", 300), ("replaced", 1200)]
        for _ in range(2):
            own.reset()
            np.testing.assert_allclose(
                decoded(client, "a", LIVE.spikes[:50]), own.decode(LIVE.spikes[:50]), atol=1e-4
            )
            if client.post("/sessions/a/undo").is_success:
                own.undo()
            client.post("/sessions/a/reset")
        assert refusal(client.post("/sessions/a/undo")) == (409, "nothing_to_undo")


def test_the_history_holds_the_last_ten_and_goes_with_the_session(tmp_path):
    with in_process(tmp_path) as client:
        calibrate(client)
        for bins in range(30, 41):
            calibrate(client, LIVE[:bins])
        assert calibrate(client, LIVE, "&dry_run=true&mode=replace")["action"] == "replaced"
        assert history(client) == [("added", bins) for bins in range(40, 30, -1)]
        client.delete("/sessions/a")
        calibrate(client)
        assert history(client) == [("replaced", 1200)]


def test_a_feedback_frame_is_answered_after_the_bins_before_it(tmp_path):
    with in_process(tmp_path) as client:
        calibrate(client)
        with client.websocket_connect("/decode/stream?session_id=a") as socket:
            socket.receive_json()
            socket.send_bytes(pack_frame(0, LIVE.spikes[:40]))
            for start in (0, 40):
                socket.send_text(
                    json.dumps({"type": "feedback", "start": start, "emg": LIVE.emg[:40].tolist()})
                )
            socket.receive_bytes()
            answer, early = socket.receive_json(), socket.receive_json()
    assert (answer["type"], answer["bins"], early["code"]) == ("feedback", 40, "not_decoded")


def test_a_checkpoint_decodes_uncalibrated_only_if_asked_each_time(tmp_path):
    with in_process(tmp_path) as client:
        calibrate(client)
    with in_process(tmp_path, decoder=tiny_checkpoint(tmp_path / "model", "stream")) as client:
        assert "for other weights" in post_bins(client, "a", LIVE.spikes[:1]).json()["detail"]
        decoded(client, "b", LIVE.spikes[:1], uncalibrated=True)
        answer = post_bins(client, "b", LIVE.spikes[:1])
        assert refusal(answer) == (409, "not_calibrated") and "other weights" not in answer.text
