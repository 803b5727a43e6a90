"""Live bins: one at a time, many sessions at once, and beside bulk work."""

import json
import math
import multiprocessing
import uuid
from collections.abc import Callable
from functools import partial
from multiprocessing.synchronize import Event

import httpx
import numpy as np

from benchmarks.inputs import Inputs, calibration_json
from benchmarks.load import PERIOD_S, Rig, SocketRig, on_the_clock
from benchmarks.processes import Server, baseline, ours, resident_mb
from benchmarks.stock import random_model
from benchmarks.table import heading, row, timings
from cortexserve.recording import Recording
from cortexserve.wire.frames import NPY_TYPE, pack_npy

# Capacity is found to within this share, by trials of this length, this many times.
PRECISION, TRIAL_S, RUNS = 0.04, 2, 3
BASELINES = {
    "fastapi": "FastAPI, stock torch",
    "onnx": "FastAPI, ONNX Runtime",
    "litserve": "LitServe, batching",
}


def _contenders(
    inputs: Inputs, measure: Callable[[str, Server, Callable[[], Rig]], None], empty: bool
) -> None:
    spikes = inputs.recording.spikes
    for name, title in BASELINES.items():
        with baseline(name) as server:
            if empty and name != "onnx":
                measure(
                    f"{title.partition(',')[0]}, empty route",
                    server,
                    partial(Rig, server.port, spikes, "/empty"),
                )
            if empty and name == "fastapi":
                measure("FastAPI, empty WebSocket", server, partial(SocketRig, server.port, spikes, "/empty"))
            if name == "onnx":
                measure(f"{title}, WebSocket", server, partial(SocketRig, server.port, spikes))
            measure(title, server, partial(Rig, server.port, spikes, name_in_body=name == "litserve"))
    # Each trial leaves its sessions behind, which must not count toward the limit on them.
    with (
        ours("--decoder", inputs.checkpoint("stream"), "--idle-s", 3) as server,
        httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client,
    ):
        exported = _exported_calibration(client, inputs.recording[:3000])

        def calibrated(kind: type[Rig]) -> Rig:
            name = uuid.uuid4().hex
            client.put(f"/sessions/{name}/calibration", content=exported).raise_for_status()
            return kind(server.port, spikes, name=name)

        measure("cortexserve, HTTP", server, partial(calibrated, Rig))
        measure("cortexserve, WebSocket", server, partial(calibrated, SocketRig))


def _exported_calibration(client: httpx.Client, recording: Recording) -> bytes:
    client.post(
        "/calibrate?session_id=first&force=true", content=calibration_json(recording)
    ).raise_for_status()
    return client.get("/sessions/first/calibration").content


def latency(inputs: Inputs) -> None:
    heading("stream, one bin")

    def measure(title: str, server: Server, connect: Callable[[], Rig]) -> None:
        rig = connect()
        row(f"{title}: back to back", timings(rig.round_trip, 3, warm_up=200), 1, resident_mb(server.process))
        row(f"{title}: at 50 Hz", on_the_clock([rig], lambda seconds: seconds < 6), 0)

    _contenders(inputs, measure, empty=True)


def capacity(inputs: Inputs) -> None:
    heading("stream, the most sessions at 50 Hz with p99 under 20 ms")

    def measure(title: str, server: Server, connect: Callable[[], Rig]) -> None:
        counts = [_most_sessions(connect, 20, 2)]
        counts += [_most_sessions(connect, max(1, counts[0]), 1.15) for _ in range(RUNS - 1)]
        print(f"  {title}: {min(counts)} to {max(counts)}, median {np.median(counts):.0f}", flush=True)

    _contenders(inputs, measure, empty=False)


def _most_sessions(connect: Callable[[], Rig], count: int, factor: float) -> int:
    """Go up or down from `count` by `factor` until the limit lies between two trials, then halve the gap."""
    held, failed = 0, math.inf
    while failed - held > max(1, PRECISION * held):
        held, failed = (count, failed) if _holds(connect, count) else (held, count)
        if failed == math.inf:
            count = math.ceil(count * factor)
        else:
            count = (held + failed) // 2 if held else max(1, math.floor(count / factor))
    return held


def _holds(connect: Callable[[], Rig], count: int) -> bool:
    rigs = [connect() for _ in range(count)]
    try:
        latencies = on_the_clock(rigs, lambda seconds: seconds < TRIAL_S)
        return np.quantile(latencies, 0.99, method="higher") < PERIOD_S
    except ConnectionError:
        return False
    finally:
        for rig in rigs:
            rig.socket.close()


def interference(inputs: Inputs) -> None:
    heading("stream, a live WebSocket at 50 Hz beside bulk work")
    binary = {"content-type": NPY_TYPE}
    calibrate = "/calibrate?session_id=bulk&force=true", calibration_json(inputs.recording[:3000]), {}
    long = calibrate[0], calibration_json(inputs.recording[:30_000]), {}
    embed = "/abide/embed", pack_npy(inputs.cohort.vectors), binary
    upload = "/abide/embed", pack_npy(np.tile(inputs.cohort.vectors, (10, 1))), binary
    replay = "/decode?session_id=replay&uncalibrated=true", pack_npy(inputs.recording.spikes), binary
    vectors = inputs.cohort.vectors.astype(float).round(4)
    in_json = "/abide/embed", json.dumps({"vectors": vectors[:300].tolist()}).encode(), {}
    form = httpx.Request("POST", "/", files={"files": ("cohort.npz", inputs.cohort_file(300).read_bytes())})
    report = "/abide/report", form.read(), {"content-type": form.headers["content-type"]}
    loads = {
        "nothing else": [],
        "300-subject JSON calls to tangent": [in_json],
        "300-subject reports": [report],
        "10-minute calibrations": [long],
        "10,000-subject .npy calls to tangent": [upload],
        "20-minute replays": [replay],
        "60 s calibrations and 1,000-subject .npy calls to tangent": [calibrate, embed],
    }
    with ours(
        "--decoder", inputs.checkpoint("stream"), "--connectome", inputs.checkpoint("tangent")
    ) as server:
        for title, requests in loads.items():
            # In processes of their own, so that the rig never waits for its interpreter.
            done = multiprocessing.Event()
            callers = [
                multiprocessing.Process(target=_repeat, args=(server.url, done, *request))
                for request in requests
            ]
            for caller in callers:
                caller.start()
            latencies = on_the_clock(
                [SocketRig(server.port, inputs.recording.spikes)], lambda seconds: seconds < 10
            )
            done.set()
            for caller in callers:
                caller.join()
                if caller.exitcode:
                    raise SystemExit("A bulk call failed.")
            row(title, latencies, 0, resident_mb(server.process))


def _repeat(url: str, done: Event, path: str, body: bytes, headers: dict[str, str]) -> None:
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        while not done.is_set():
            client.post(path, content=body, headers=headers).raise_for_status()


def memory(inputs: Inputs) -> None:
    print("\nMemory")
    spikes = inputs.recording.spikes
    # A session's size does not depend on cortexfm's depth, and one layer is quick enough on a CPU.
    shallow = inputs.folder / "cortexfm-shallow"
    random_model("cortexfm", layers=1).save(shallow, {}, "Random weights, for timing.")
    for name, checkpoint in {"stream": inputs.checkpoint("stream"), "cortexfm": shallow}.items():
        with ours("--decoder", checkpoint) as server:
            print(f"  a calibrated, idle session of {name}: {_session_kb(server, inputs):.0f} kB")
    with ours("--decoder", inputs.checkpoint("stream")) as server:
        rig, sizes = SocketRig(server.port, spikes), []
        for bins in (10_000, 990_000):
            for _ in range(bins):
                rig.round_trip()
            sizes.append(resident_mb(server.process))
        print(f"  after 10,000 single bins: {sizes[0]:.1f} MB; after 1,000,000: {sizes[1]:.1f} MB")


def _session_kb(server: Server, inputs: Inputs) -> float:
    """The growth over 500 sessions, after a first 100. Each has a calibration and has decoded a bin."""
    with httpx.Client(base_url=server.url, timeout=120) as client:
        exported = _exported_calibration(client, inputs.recording[:400])
        one_bin, sizes = inputs.recording.spikes[:1], []
        for numbers in (range(100), range(100, 600)):
            for number in numbers:
                client.put(f"/sessions/s{number}/calibration", content=exported).raise_for_status()
                client.post(f"/decode?session_id=s{number}", content=pack_npy(one_bin)).raise_for_status()
            sizes.append(resident_mb(server.process))
    return (sizes[1] - sizes[0]) * 1024 / 500
