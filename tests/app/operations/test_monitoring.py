"""Metrics, logs and readiness, and what one failing request does to the others."""

import asyncio
import json
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from copy import copy

import numpy as np
import pytest

from app.decoding import runner
from app.decoding.queries import LiveQuery
from app.logs import REPEAT_AFTER_S, Repeats
from cortexserve.wire import limits
from tests.support.decoders import BIN_SIZE_S, UNITS
from tests.support.processes import wait_until
from tests.support.service import in_process
from tests.support.streams import (
    SPIKES,
    calibrated,
    decoded,
    is_close,
    offline,
    post_bins,
    read_metrics,
    refusal,
)

BIN = SPIKES[:1]
MARKED = np.full((1, UNITS), 213, np.uint8)


@pytest.fixture
def client(tmp_path, monkeypatch):
    """With the decoder in a thread, as on a GPU."""
    monkeypatch.setattr(runner, "ON_LOOP_UNDER_S", 0)
    with in_process(tmp_path) as client:
        calibrated(client, "s")
        yield client


def on_marked_bins(monkeypatch, action):
    """Returns the sizes of the batches, as they run."""
    decode_batch, sizes = runner.decode_batch, []

    def watched(decoder, calibrations, states, spikes):
        sizes.append(len(spikes))
        for counts in spikes:
            if np.array_equal(counts, MARKED):
                action(counts)
        return decode_batch(decoder, calibrations, states, spikes)

    monkeypatch.setattr(runner, "decode_batch", watched)
    return sizes


def choke(counts):
    raise ValueError(f"cannot use {counts!r}")


def test_metrics_count_what_happened(client, monkeypatch):
    on_marked_bins(monkeypatch, lambda _: time.sleep(2 * BIN_SIZE_S))
    before = read_metrics(client)
    decoded(client, "s", SPIKES[:30], 0)
    decoded(client, "s", MARKED, 37, on_gap="continue")
    post_bins(client, "s", BIN, 0)
    post_bins(client, "other", BIN)
    after = read_metrics(client)
    grew = {name: value - before.get(name, 0) for name, value in after.items()}
    assert (after["sessions"], grew["bins_total"], grew["missed_bins_total"]) == (1, 31, 7)
    assert grew["late_bins_total"] == 1
    assert grew["refusals_total start_mismatch"] == grew["refusals_total not_calibrated"] == 1
    assert grew["queue_seconds_count"] == grew["compute_seconds_count"] == grew["batch_size_sum"] == 2
    assert grew["compute_seconds_sum"] >= 2 * BIN_SIZE_S


def test_one_failing_request_fails_no_other_in_its_batch(client, monkeypatch):
    names = ["s", "t", "u"]
    for name in names:
        calibrated(client, name)
        decoded(client, name, BIN, 0)
    sizes, decoding = on_marked_bins(monkeypatch, choke), client.app.state.service.sessions

    async def together():
        bins = SPIKES[1:2], MARKED, SPIKES[1:2]
        requests = [
            decoding.decode(LiveQuery(session_id=name), one, 1, copy)
            for name, one in zip(names, bins, strict=True)
        ]
        return await asyncio.gather(*requests, return_exceptions=True)

    first, failed, last = client.portal.call(together)
    expected = offline(SPIKES[:2])[1:]
    assert sizes[0] == 3 and isinstance(failed, ValueError)
    assert is_close(first.emg, expected) and is_close(last.emg, expected)
    assert is_close(decoded(client, "t", SPIKES[1:2], 1), expected)


def test_logs_are_json_with_no_line_per_bin_and_no_data(tmp_path, monkeypatch, capsys):
    on_marked_bins(monkeypatch, choke)
    with in_process(tmp_path) as client:
        calibrated(client, "s")
        for _ in range(20):
            decoded(client, "s", BIN)
            assert refusal(post_bins(client, "s", BIN[:, :3])) == (422, "wrong_width")
            failed = post_bins(client, "s", MARKED)
            assert refusal(failed) == (500, "internal_error") and "213" not in failed.text
    lines = [json.loads(line) for line in capsys.readouterr().err.splitlines()]
    assert [line["event"] for line in lines] == ["models loaded", "calibration", "request failed"]
    assert lines[1]["session"] == "s" and lines[1]["applied"]
    assert lines[2]["exception"] == "ValueError: cannot use array(..." and "choke" in lines[2]["traceback"]


def test_a_repeated_fault_is_logged_again_with_its_count():
    repeats, passed = Repeats(), []
    for second in range(2 * REPEAT_AFTER_S + 1):
        record = logging.makeLogRecord({"levelno": logging.ERROR, "created": 1e9 + second})
        if repeats.filter(record):
            passed.append(vars(record).get("held_back"))
    assert passed == [None, REPEAT_AFTER_S - 1, REPEAT_AFTER_S - 1]


def test_a_stuck_decoder_is_alive_but_not_ready(client, monkeypatch):
    release = threading.Event()
    sizes = on_marked_bins(monkeypatch, lambda _: release.wait(60))
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(decoded, client, "s", MARKED)
        wait_until(lambda: sizes)
        with monkeypatch.context() as impatient:
            impatient.setattr(runner, "PATIENCE_S", 0)
            answers = client.get("/readyz"), client.get("/healthz")
        release.set()
        assert is_close(stuck.result(), offline(MARKED))
    assert refusal(answers[0]) == (503, "not_ready") and answers[1].status_code == 200
    assert client.get("/readyz").status_code == 200


def test_a_decoder_that_fails_on_everything_is_not_ready(client, monkeypatch):
    on_marked_bins(monkeypatch, choke)
    assert post_bins(client, "s", MARKED).status_code == 500
    assert client.get("/readyz").status_code == 200
    with monkeypatch.context() as broken:
        broken.setattr(client.app.state.service.sessions.runner(None).decoder, "advance", lambda *_: 1 / 0)
        assert post_bins(client, "s", BIN).status_code == 500
        broken.setattr(runner, "PATIENCE_S", 0)
        assert refusal(client.get("/readyz")) == (503, "not_ready")
    assert client.get("/readyz").status_code == 200


def test_running_out_of_memory_is_a_refusal(client, monkeypatch):
    def exhaust(_):
        raise MemoryError

    on_marked_bins(monkeypatch, exhaust)
    assert refusal(post_bins(client, "s", MARKED)) == (429, "overloaded")
    assert is_close(decoded(client, "s", BIN, 0), offline(BIN))


def test_a_stalled_upload_gives_its_bytes_back(client, monkeypatch):
    monkeypatch.setattr(limits, "STALLED_UPLOAD_S", 0.05)
    monkeypatch.setattr(limits, "BYTES_IN_FLIGHT", 3 * limits.MIB)
    scope = {"type": "http", "method": "POST", "path": "/decode", "query_string": b"session_id=s"}

    async def upload():
        parts, sent = asyncio.Queue(), asyncio.Queue()
        parts.put_nowait({"type": "http.request", "body": bytes(2 * limits.MIB), "more_body": True})
        await client.app(scope | {"headers": [(b"host", b"localhost")]}, parts.get, sent.put)
        return (await sent.get())["status"]

    async def two_at_once():
        return await asyncio.gather(upload(), upload())

    assert client.portal.call(two_at_once) == client.portal.call(two_at_once) == [408, 429]
