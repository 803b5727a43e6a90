"""Every route through the Python client and as JSON, and every command, on small and large inputs."""

import json
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from functools import partial

import httpx
import numpy as np
import psutil

from benchmarks.inputs import Inputs, calibration_json
from benchmarks.processes import CORTEXSERVE, Server, baseline, ours, peak_memory
from benchmarks.table import heading, row, timings
from cortexserve import Client


def _measure(server: Server, title: str, call: Callable[[], object], items: int = 1) -> None:
    with peak_memory(server.process) as samples:
        times = timings(call, seconds=1, least=2, warm_up=1)
    row(title, times, items, max(samples))


def _poster(http: httpx.Client, path: str, body: bytes) -> Callable[[], object]:
    headers = {"content-type": "application/json"}
    return lambda: http.post(path, content=body, headers=headers).raise_for_status()


def decoding_routes(inputs: Inputs) -> None:
    day = inputs.recording
    whole = json.dumps({"spikes": day.spikes.tolist()}).encode()
    heading("A 20-minute replay as JSON, baselines (50 items/s is real time)")
    for name in ("fastapi", "onnx"):
        with baseline(name) as server, httpx.Client(base_url=server.url, timeout=300) as http:
            _measure(server, name, _poster(http, "/decode?session_id=a&uncalibrated=true", whole), len(day))
    for name, decoder in (("stream", inputs.checkpoint("stream")), ("linear", "linear")):
        heading(f"Decoding routes, {name}")
        with ours("--decoder", decoder) as server, httpx.Client(base_url=server.url, timeout=300) as http:
            measure = partial(_measure, server)
            for seconds in (60, 600):
                body = calibration_json(day[: seconds * 50])
                measure(
                    f"/calibrate, {seconds} s",
                    _poster(http, "/calibrate?session_id=a&force=true", body),
                    seconds * 50,
                )
            measure("/decode, 20 minutes as JSON", _poster(http, "/decode?session_id=a", whole), len(day))
            for path in (
                "/sessions",
                "/sessions/a?recent=128",
                "/sessions/a/calibration",
                "/models",
                "/metrics",
                "/readyz",
            ):
                measure(f"GET {path}", partial(http.get, path))
            measure("/sessions/a/reset", _poster(http, "/sessions/a/reset", b""))
            with Client(server.url) as client:
                session = client.session("b")
                first = day[:3000]
                calibrate = partial(session.calibrate, first.spikes, first.emg, bin_size_s=0.02, force=True)
                measure("Client: calibrate, 60 s", calibrate, len(first))
                measure("Client: decode, 20 minutes as .npy", partial(session.decode, day.spikes), len(day))
                measure("Client: step", partial(session.step, day.spikes[0]))
                times = [np.full(count, 0.01) for count in day.spikes[0]]
                measure("Client: step_times", partial(session.step_times, times, 0.0))


def connectome_routes(inputs: Inputs) -> None:
    vectors = inputs.cohort.vectors
    for name, model in (("tangent", inputs.checkpoint("tangent")), ("networks", "networks")):
        heading(f"Connectome routes, {name}")
        with (
            ours("--connectome", model) as server,
            httpx.Client(base_url=server.url, timeout=300) as http,
            Client(server.url) as client,
        ):
            measure = partial(_measure, server)
            for subjects in (1, 200):
                body = json.dumps({"vectors": vectors[:subjects].tolist()}).encode()
                measure(f"/abide/embed, {subjects} as JSON", _poster(http, "/abide/embed", body), subjects)
            calls = {client.embed: (1, 1000), client.qc: (1, 1000), client.cluster: (100, 1000)}
            for call, sizes in (calls | ({client.explain: (1, 100)} if name == "tangent" else {})).items():
                for subjects in sizes:
                    measure(
                        f"Client: {call.__name__}, {subjects}", partial(call, vectors[:subjects]), subjects
                    )
            measure(
                "Client: add_site, 100", lambda: client.add_site(vectors[:100], site=uuid.uuid4().hex), 100
            )
            measure("Client: read, 100 in one .npz", partial(client.read, [inputs.cohort_file(100)]), 100)


def commands(inputs: Inputs) -> None:
    heading("Commands, from start to exit")

    def measure(title: str, *command: object, out: bool = True) -> None:
        target = ["--out", inputs.folder / uuid.uuid4().hex] if out else []
        began = time.perf_counter()
        process = subprocess.Popen(
            [*map(str, [*command, *target])], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        with peak_memory(psutil.Process(process.pid)) as samples:
            _, errors = process.communicate()
        if process.returncode:
            sys.exit(errors.decode())
        row(title, [time.perf_counter() - began], 0, max(samples))

    def module(name: str) -> list[str]:
        return [sys.executable, "-m", f"training.{name}"]

    measure("import the client", sys.executable, "-c", "from cortexserve import Client", out=False)
    measure("cortexserve --version", *CORTEXSERVE, "--version", out=False)
    measure("cortexserve simulate", *CORTEXSERVE, "simulate", inputs.folder / "simulated", out=False)
    stream = inputs.checkpoint("stream")
    for seconds in (120, 1200):
        data = inputs.recording_file(seconds)
        with ours("--decoder", stream) as server:
            measure(f"cortexserve replay, {seconds} s", *CORTEXSERVE, "replay", data, "--url", server.url)
        measure(f"prepare, {seconds} s", *module("prepare"), "--data", data)
        measure(f"evaluate stream, {seconds} s", *module("evaluate"), "--decoder", stream, "--data", data)
    measure(
        "pretrain stream, 100 steps", *module("pretrain"), "--model", "stream", "--data", data, "--steps", 100
    )
    for subjects in (100, 1000):
        data = inputs.cohort_file(subjects)
        measure(f"abide tangent, {subjects} subjects", *module("abide"), "--model", "tangent", "--data", data)
        measure(f"cortexserve cohort, {subjects} subjects", *CORTEXSERVE, "cohort", data)
    measure("cortexserve cohort, 10,000 subjects", *CORTEXSERVE, "cohort", inputs.cohort_file(10_000))
