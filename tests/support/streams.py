"""Calibrating and streaming over the wire, and the offline output to compare with."""

import json
from functools import cache

import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

from cortexserve.wire.decoding import Window
from cortexserve.wire.frames import pack_frame, unpack_frame
from tests.support.decoders import BIN_SIZE_S, MUSCLES, calibrate, day, decode, tiny_decoder
from tests.support.service import calibration_body

SPIKES = day(0).spikes


@cache
def body_of(number):
    return json.dumps(calibration_body(day(number, 25.0))).encode()


def post_calibration(client, session, number=0):
    """Each `number` is another day, and so a calibration with clearly other outputs."""
    return client.post(f"/calibrate?session_id={session}&force=true", content=body_of(number))


def calibrated(client, session, number=0):
    answer = post_calibration(client, session, number)
    assert answer.status_code == 200 and answer.json()["applied"], answer.text


@cache
def _fitted(kind, number):
    decoder, recording = tiny_decoder(kind), day(number, 25.0)
    window = Window(recording.spikes, recording.emg.astype(float))
    return decoder, calibrate(decoder, [window], muscles=recording.muscles, bin_size_s=BIN_SIZE_S)[0]


def offline(spikes, number=0, kind="linear"):
    """The EMG from a fresh state, with no service involved."""
    return decode(*_fitted(kind, number), spikes)


def is_close(emg, expected):
    return np.shape(emg) == expected.shape and np.allclose(emg, expected, rtol=1e-3, atol=1e-4)


def post_bins(client, session, spikes, start=None, **query):
    body = {"spikes": spikes.tolist(), "start": start}
    return client.post("/decode", params={"session_id": session, **query}, json=body)


def decoded(client, session, spikes, start=None, **query):
    answer = post_bins(client, session, spikes, start, **query)
    assert answer.status_code == 200, answer.text
    return np.array(answer.json()["emg"])


def refusal(answer):
    assert answer.headers["content-type"] == "application/json" and answer.json()["detail"], answer.text
    return answer.status_code, answer.json()["code"]


def open_stream(url, session, query="", key=None, **options):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    address = f"ws{url.removeprefix('http')}/decode/stream?session_id={session}{query}"
    return connect(address, additional_headers=headers, proxy=None, max_size=None, **options)


def exchange(socket, start, spikes):
    """Send a frame. Returns its EMG, or None if it is refused, and the text frames up to then by type."""
    socket.send(pack_frame(start, spikes))
    notes = {}
    while isinstance(message := socket.recv(60), str):
        note = json.loads(message)
        notes[note["type"]] = note
        if note["type"] == "error":
            return None, notes
    answered, emg = unpack_frame(message, "<f4")
    assert answered == start
    return emg.reshape(-1, MUSCLES), notes


def read_metrics(client, decoder="linear"):
    """Each sample by its name, with any label's value after a space, but for this decoder's name."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        " ".join([sample.name.removeprefix("cortexserve_"), *sample.labels.values()]).replace(
            f" {decoder}", ""
        ): sample.value
        for family in families
        for sample in family.samples
    }
