"""Live bins: one at a time, many sessions at once, and beside bulk work."""

import json
import threading
from collections.abc import Callable
from functools import partial

import httpx
import numpy as np

from benchmarks.inputs import Inputs, calibration_json
from benchmarks.load import PERIOD_S, Rig, SocketRig, on_the_clock
from benchmarks.processes import Server, baseline, ours, resident_mb
from benchmarks.table import heading, row, timings
from cortexserve.wire import NPY_TYPE, pack_npy

SESSIONS = (5, 10, 15, 20, 30, 40, 50, 60, 80, 100, 125, 150, 175, 200, 250, 300, 350, 400)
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
            measure(title, server, partial(Rig, server.port, spikes, name_in_body=name == "litserve"))
    with ours("--decoder", inputs.checkpoint("stream")) as server:
        measure("cortexserve, HTTP", server, partial(Rig, server.port, spikes))
        measure("cortexserve, WebSocket", server, partial(SocketRig, server.port, spikes))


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
        held, best, failures = 0, [np.nan], 0
        for count in SESSIONS:
            rigs = [connect() for _ in range(count)]
            try:
                latencies = on_the_clock(rigs, lambda seconds: seconds < 3)
            except ConnectionError:
                latencies = [np.inf]
            for rig in rigs:
                rig.socket.close()
            if np.quantile(latencies, 0.99, method="higher") < PERIOD_S:
                held, best, failures = count, latencies, 0
            elif (failures := failures + 1) == 2:
                break
        row(f"{title}: {held} sessions", best, 0, resident_mb(server.process))

    _contenders(inputs, measure, empty=False)


def interference(inputs: Inputs) -> None:
    heading("stream, a live WebSocket at 50 Hz beside bulk work")
    binary = {"content-type": NPY_TYPE}
    calibrate = "/calibrate?session_id=bulk&force=true", calibration_json(inputs.recording[:3000]), {}
    embed = "/abide/embed", pack_npy(inputs.cohort.vectors), binary
    replay = "/decode?session_id=replay", pack_npy(inputs.recording.spikes), binary
    in_json = "/abide/embed", json.dumps({"vectors": inputs.cohort.vectors[:200].tolist()}).encode(), {}
    loads = {
        "nothing else": [],
        "60 s calibrations and 1,000-subject .npy calls to tangent": [calibrate, embed],
        "20-minute replays": [replay],
        "200-subject JSON calls to tangent": [in_json],
    }
    with ours(
        "--decoder", inputs.checkpoint("stream"), "--connectome", inputs.checkpoint("tangent")
    ) as server:
        for title, requests in loads.items():
            done = threading.Event()
            threads = [
                threading.Thread(target=_repeat, args=(server, done, *request)) for request in requests
            ]
            for thread in threads:
                thread.start()
            latencies = on_the_clock(
                [SocketRig(server.port, inputs.recording.spikes)], lambda seconds: seconds < 15
            )
            done.set()
            for thread in threads:
                thread.join()
            row(title, latencies, 0, resident_mb(server.process))


def _repeat(server: Server, done: threading.Event, path: str, body: bytes, headers: dict[str, str]) -> None:
    with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client:
        while not done.is_set():
            # In pieces, since one large send would hold this process's clock up.
            pieces = (body[first : first + 65536] for first in range(0, len(body), 65536))
            client.post(
                path, content=pieces, headers=headers | {"content-length": str(len(body))}
            ).raise_for_status()


def memory(inputs: Inputs) -> None:
    print("\nMemory")
    spikes = inputs.recording.spikes
    with (
        ours("--decoder", inputs.checkpoint("stream")) as server,
        httpx.Client(base_url=server.url) as client,
    ):
        body, sizes = calibration_json(inputs.recording[:400]), []
        for first in (0, 100):
            for number in range(first, first + (500 if first else 100)):
                client.post(f"/calibrate?session_id=s{number}&force=true", content=body).raise_for_status()
                client.post(
                    f"/decode?session_id=s{number}", content=pack_npy(spikes[:128])
                ).raise_for_status()
            sizes.append(resident_mb(server.process))
        print(f"  a calibrated, idle session of stream: {(sizes[1] - sizes[0]) * 1024 / 500:.0f} kB")
        rig, sizes = SocketRig(server.port, spikes), []
        for bins in (10_000, 990_000):
            for _ in range(bins):
                rig.round_trip()
            sizes.append(resident_mb(server.process))
        print(f"  after 10,000 single bins: {sizes[0]:.1f} MB; after 1,000,000: {sizes[1]:.1f} MB")
