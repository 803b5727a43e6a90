import io
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cortexserve.wire import limits
from tests.support.decoders import UNITS, day
from tests.support.service import calibration_body, in_process

SPIKES = day().spikes[600:1000]
BIN = SPIKES[0].tolist()


def post(client, spikes, name="a", query="", **fields):
    return client.post(
        f"/decode?session_id={name}&uncalibrated=true{query}",
        json={"spikes": np.asarray(spikes).tolist(), **fields},
    )


def emg(client, spikes, name="a", **fields):
    response = post(client, spikes, name, **fields)
    assert response.status_code == 200, response.text
    return np.array(response.json()["emg"])


def test_streamed_output_equals_offline_output_however_it_is_cut(rig):
    offline = rig.open("a")
    parts = [SPIKES[0], *np.split(SPIKES[1:], [1, 2, 9, 41, 42, 75, 380])]
    np.testing.assert_allclose(
        np.vstack([emg(rig.client, part) for part in parts]), offline(SPIKES), atol=1e-4
    )


def test_sessions_decoded_together_equal_each_one_alone(rig):
    offline = [rig.open(f"s{number}", number) for number in range(4)]

    def stream(number):
        parts = np.split(day(number).spikes[:60], 60 // (1 + number // 3))
        return np.vstack([emg(rig.client, part, f"s{number}") for part in parts])

    with ThreadPoolExecutor(4) as pool:
        for number, found in enumerate(pool.map(stream, range(4))):
            np.testing.assert_allclose(found, offline[number](day(number).spikes[:60]), atol=1e-4)


def test_concurrent_requests_of_one_session_each_run_whole(rig):
    offline = rig.open("a")
    parts = np.split(SPIKES, [1, 101, 102, 110, 300])
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda part: post(rig.client, part).json(), parts))
    order = np.argsort([answer["start"] for answer in answers])
    expected = offline(np.vstack([parts[index] for index in order]))
    np.testing.assert_allclose(np.vstack([answers[index]["emg"] for index in order]), expected, atol=1e-4)


def test_a_calibration_clears_the_state_and_keeps_the_count_and_a_reset_the_reverse(rig):
    rig.open("a", 1)
    emg(rig.client, SPIKES[:50])
    offline = rig.open("a")
    np.testing.assert_allclose(emg(rig.client, SPIKES[50:60], start=50), offline(SPIKES[50:60]), atol=1e-4)
    assert rig.client.post("/sessions/a/reset").json()["next"] == 0
    np.testing.assert_allclose(emg(rig.client, SPIKES[:10], start=0), offline(SPIKES[:10]), atol=1e-4)


def test_npy_in_and_out_equals_json(client):
    file = io.BytesIO()
    np.save(file, np.asfortranarray(SPIKES.astype(">i4")))
    response = client.post("/decode?session_id=npy&uncalibrated=true&start=0", content=file.getvalue())
    np.testing.assert_array_equal(np.load(io.BytesIO(response.content)), emg(client, SPIKES))
    assert json.loads(response.headers["cortexserve-fields"])["muscles"] == list(day().muscles)
    as_json = client.post(
        "/decode?session_id=npy&uncalibrated=true",
        content=file.getvalue(),
        headers={"accept": "application/json"},
    )
    assert as_json.json()["start"] == len(SPIKES)


def test_bodies_and_answers_in_many_pieces_equal_short_ones(client):
    spikes = np.resize(SPIKES, (90_000, SPIKES.shape[1]))
    file = io.BytesIO()
    np.save(file, spikes)
    as_npy, as_json = (
        client.post("/decode?session_id=npy&uncalibrated=true", content=file.getvalue()),
        post(client, spikes),
    )
    assert len(file.getvalue()) > 2**20 and len(as_npy.content) > 2**19
    for response in (as_npy, as_json):
        assert int(response.headers["content-length"]) == len(response.content)
    whole = np.load(io.BytesIO(as_npy.content))
    np.testing.assert_array_equal(whole, as_json.json()["emg"])
    np.testing.assert_allclose(whole[:100], emg(client, spikes[:100], "short"), atol=1e-5)
    assert whole.shape == (90_000, 3) and as_json.json()["muscles"] == list(day().muscles)


def test_a_repeat_gets_the_same_answer_and_is_applied_once(client):
    first = post(client, SPIKES[:256], start=0).json()
    assert post(client, SPIKES[:256], start=0).json() == first
    for spikes, start in [(SPIKES[1:257], 0), (SPIKES[:1], 255), (SPIKES[:1], 300)]:
        refusal = post(client, spikes, start=start)
        assert (refusal.status_code, refusal.json()["code"], refusal.json()["expected"]) == (
            409,
            "start_mismatch",
            256,
        )
    np.testing.assert_allclose(
        emg(client, SPIKES[256:], start=256), emg(client, SPIKES, "b")[256:], atol=1e-5
    )


def test_the_same_bytes_in_another_shape_are_no_repeat(client):
    emg(client, SPIKES[:2], start=0)
    for shape in [(1, -1), (4, -1)]:
        assert post(client, SPIKES[:2].reshape(shape), start=0).json()["code"] == "start_mismatch"


def test_a_live_rig_carries_on_after_a_gap(client):
    emg(client, SPIKES[:5], start=0)
    answer = post(client, SPIKES[8:10], query="&on_gap=continue", start=8).json()
    assert (answer["start"], answer["missed"], client.get("/sessions/a").json()["next"]) == (8, 3, 10)
    assert post(client, SPIKES[:1], query="&on_gap=continue", start=2).status_code == 409


def with_value(value):
    return '{"spikes": [%s, [%s, %s]]}' % (BIN, value, str(BIN[1:])[1:-1])  # noqa: UP031


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (json.dumps({"spikes": [BIN[1:]]}), f"must hold {UNITS} counts"),
        (json.dumps({"spikes": [BIN, BIN[1:]]}), "differ in length"),
        (json.dumps({"spikes": []}), "empty"),
        (json.dumps({"spikes": [[BIN]]}), "list of numbers"),
        (json.dumps({"spikes": [BIN], "start": -1}), "start"),
        (json.dumps({"spikes": [BIN], "secret": 1}), "unknown field"),
        (json.dumps({}), "spikes"),
        (with_value(-1), "negative"),
        (with_value(0.5), "fractional"),
        (with_value(256), "too large"),
        (with_value("1e300"), "too large"),
        (with_value("1e999"), "out of range"),
        (with_value("NaN"), "NaN"),
        (with_value("true"), "list of numbers"),
        (with_value('"secret"'), "list of numbers"),
        (with_value("null"), "list of numbers"),
        ('{"spikes": [[1,', "not valid JSON"),
        (b'{"\xff": 1}', "not"),
        ('{"spikes": ' + "[" * 5000, "nested"),
        (b"\x93NUMPY\x01\x00broken", ".npy"),
    ],
    ids=lambda value: str(value)[:14],
)
def test_bad_input_names_its_cause_and_changes_nothing(client, body, cause):
    emg(client, SPIKES[:5])
    for name in ("a", "new"):
        response = client.post(f"/decode?session_id={name}&uncalibrated=true", content=body)
        assert response.status_code == 422
        assert cause in response.json()["detail"] and "secret" not in response.text
    assert [view["session_id"] for view in client.get("/sessions").json()["sessions"]] == ["a"]
    np.testing.assert_allclose(emg(client, SPIKES[5:9], start=5), emg(client, SPIKES[:9], "b")[5:], atol=1e-5)


@pytest.mark.parametrize(
    "query", ["", "session_id=", "session_id=a%20b", "session_id=a%0A", "session_id=" + "a" * 65]
)
def test_a_bad_session_id_is_refused(client, query):
    response = client.post(f"/decode?{query}", json={"spikes": BIN})
    assert response.status_code == 422 and "session_id" in response.json()["detail"]


def test_an_oversized_body_is_refused(client):
    response = client.post("/decode?session_id=a", content=b" " * (limits.JSON_BYTES + 1))
    assert response.status_code == 413 and ".npy" in response.json()["detail"]


def test_linear_needs_a_calibration_and_a_useless_one_is_not_applied(tmp_path):
    noise = calibration_body(day()[:600])
    noise["windows"][0]["emg"] = np.random.default_rng(0).random((600, 3)).tolist()
    with in_process(tmp_path) as client:
        assert client.post("/calibrate?session_id=a", json=noise).json()["applied"] is False
        assert post(client, BIN).json()["code"] == "not_calibrated"
        assert client.get("/sessions").json() == {"sessions": []}
        good = client.post("/calibrate?session_id=a", json=calibration_body(day()[:600])).json()
        client.post("/calibrate?session_id=a", json=noise)
        assert client.get("/sessions/a").json()["calibration"]["r2_after"] == good["r2_after"] > 0.3
        assert client.post("/calibrate?session_id=a&force=true", json=noise).json()["applied"] is True


def test_null_emg_is_missing(client):
    body = calibration_body(day()[:600])
    body["windows"][0]["emg"][:50] = [None] * 50
    body["windows"][0]["emg"][60][1] = None
    body["windows"][0]["mask"] = [True] * 590 + [False] * 10
    assert client.post("/calibrate?session_id=a", json=body).json()["bins"] == 540


def test_an_old_calibration_stops_a_new_stream_but_not_a_running_one(client, monkeypatch):
    for name in ("running", "new"):
        client.post(f"/calibrate?session_id={name}&force=true", json=calibration_body(day()[:600]))
    emg(client, BIN, "running")
    tomorrow = time.time() + 12.1 * 3600
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert post(client, BIN, "running", "&on_gap=continue", start=7).status_code == 200
    assert post(client, BIN, "new").json()["code"] == "calibration_stale"
    assert post(client, BIN, "new", "&on_gap=continue", start=1).json()["code"] == "calibration_stale"
    assert post(client, BIN, "new", "&reuse=true").json()["calibrated"] is True


def test_a_session_shows_its_recent_bins_and_can_be_deleted(client):
    client.post("/calibrate?session_id=a&force=true", json=calibration_body(day()[:600]))
    decoded = np.vstack([emg(client, part) for part in np.split(SPIKES, [300, 301, 399])])
    recent = client.get("/sessions/a?recent=500").json()["recent"]
    assert recent == {
        "start": 272,
        "spikes": SPIKES[272:].tolist(),
        "emg": decoded[272:].tolist(),
        "true_emg": None,
    }
    assert client.delete("/sessions/a").is_success
    gone = [client.get("/sessions/a"), client.post("/sessions/a/reset"), client.delete("/sessions/a")]
    assert [response.status_code for response in gone] == [404] * 3
    assert post(client, BIN).json()["calibrated"] is False


def test_drift_reaches_the_answer(client):
    assert post(client, SPIKES).json()["drift"]["recalibrate"] is False
    assert post(client, np.zeros((100, UNITS), int)).json()["drift"]["recalibrate"] is True


def test_the_examples_in_the_docs_are_short_and_work(rig):
    paths, answers = rig.client.get("/openapi.json").json()["paths"], {}
    for path in ("/calibrate", "/decode", "/feedback"):
        operation = paths[path]["post"]
        query = {one["name"]: one["example"] for one in operation["parameters"] if "example" in one}
        example = operation["requestBody"]["content"]["application/json"]["example"]
        answers[path] = rig.client.post(path, params=query, json=example).json()
        assert len(json.dumps(example)) < 300
    assert answers["/calibrate"]["applied"] and answers["/feedback"]["bins"] == 1
    assert len(answers["/decode"]["emg"][0]) == len(answers["/decode"]["muscles"])


def test_stored_sessions_are_listed_and_refused_ones_on_request(tmp_path):
    with in_process(tmp_path) as client:
        client.post("/calibrate?session_id=a", json=calibration_body(day()[:600]))
    with in_process(tmp_path) as client:

        def listed(query=""):
            views = client.get(f"/sessions{query}").json()["sessions"]
            return [
                (one["session_id"], one["in_memory"], (one["refusal"] or {}).get("code")) for one in views
            ]

        post(client, BIN[1:]), post(client, BIN, "b")
        assert listed() == [("a", False, "wrong_width")]
        emg(client, BIN)
        assert listed("?refused=true") == [("a", True, None), ("b", False, "not_calibrated")]
