"""`cortexserve brand` between a real Redis and a real service, both on loopback."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import pytest
import redis
from numpy.testing import assert_allclose

from cortexserve import Client
from tests.support.client import FIRST, KEY, calibrated, shared_service
from tests.support.decoders import day
from tests.support.service import ROOT, free_port, served

pytestmark = pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")

REST = day().spikes[FIRST:]
# The model's bins of 50 ms, as five of 10 ms each.
FINE = np.random.default_rng(0).multinomial(REST, [0.2] * 5).transpose(0, 2, 1).reshape(-1, REST.shape[1])


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def running_redis(folder, port):
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL) as process,
        redis.Redis("127.0.0.1", port) as server,
    ):

        def answers():
            with suppress(redis.ConnectionError):
                return server.ping()

        try:
            wait_for(answers)
            yield server
        finally:
            process.kill()


@pytest.fixture
def rig(tmp_path):
    return SimpleNamespace(folder=tmp_path, port=free_port(), log=tmp_path / "bridge.log")


def command(rig, url, name, *flags):
    addresses = ["--url", url, "--redis-url", f"redis://127.0.0.1:{rig.port}"]
    return [sys.executable, "-m", "app.cli", "brand", "--session", name, *addresses, *map(str, flags)]


@contextmanager
def bridged(rig, *flags, url=None):
    """A bridge on a newly calibrated session. `tally` is set once it has stopped."""
    url, name = url or shared_service().url, secrets.token_hex(4)
    with Client(url, KEY) as client:
        calibrated(client.session(name))
    flags = "--input-bin-ms", 10, "--max-lag-s", 60, "--json", *flags
    options = {"cwd": ROOT, "env": os.environ | {"CORTEXSERVE_API_KEY": KEY}, "stdout": subprocess.PIPE}
    with (
        rig.log.open("wb") as log,
        subprocess.Popen(command(rig, url, name, *flags), stderr=log, **options) as bridge,
    ):
        try:
            wait_for(lambda: "Ctrl-C" in rig.log.read_text() or bridge.poll() is not None)
            yield bridge
            bridge.send_signal(signal.SIGINT)
            bridge.tally = json.loads(bridge.communicate(timeout=30)[0])
        finally:
            bridge.kill()


def publish(server, rows, stream="binned_spikes", field="samples", dtype="int8"):
    with server.pipeline() as commands:
        for row in rows:
            entry = {field: FINE[row].astype(dtype).tobytes(), "i": np.uint64(1000 + row).tobytes()}
            commands.xadd(
                stream, entry | {"ts": np.uint64(row).tobytes(), "sync": json.dumps({"count": row})}
            )
        commands.execute()


def outputs(server, count, stream="decoded_emg"):
    wait_for(lambda: server.xlen(stream) >= count)
    return [fields for _, fields in server.xrange(stream)]


def column(entries, field, dtype):
    return np.array([np.frombuffer(entry[field], dtype) for entry in entries]).squeeze()


def expected(spikes):
    with Client(shared_service().url, KEY) as client:
        return calibrated(client.session(secrets.token_hex(4))).decode(spikes)


def test_the_true_emg_comes_back_as_feedback(rig):
    truth = day().emg[FIRST : FIRST + 60]
    with running_redis(rig.folder, rig.port) as server, bridged(rig, "--feedback-stream", "emg") as bridge:
        publish(server, range(300))
        decoded = column(outputs(server, 60), b"samples", "f4")
        with server.pipeline() as commands:
            for row in range(300):
                commands.xadd(
                    "emg", {"samples": truth[row // 5].tobytes(), "i": np.uint64(1000 + row).tobytes()}
                )
            commands.execute()
        with Client(shared_service().url, KEY) as client:
            wait_for(lambda: any(view["feedback"] and view["next"] == 60 for view in client.sessions()))
    assert bridge.tally["feedback_bins"] == 60
    assert bridge.tally["r2_live"] == pytest.approx(
        1 - ((truth - decoded) ** 2).mean(0).sum() / truth.var(0).sum(), abs=1e-4
    )


def test_finer_bins_are_summed_and_answered_in_brands_format(rig):
    with running_redis(rig.folder, rig.port) as server:
        publish(server, range(500, 507))  # from before the bridge
        with bridged(rig) as bridge:
            began = time.monotonic_ns()
            publish(server, range(2000))
            entries = outputs(server, 400)
    assert_allclose(column(entries, b"samples", "<f4"), expected(REST[:400]), atol=1e-4)
    assert column(entries, b"i", "<u8").tolist() == list(range(400))
    assert column(entries, b"i_in", "<u8").tolist() == list(range(1004, 3000, 5))
    assert [json.loads(entry[b"sync"])["count"] for entry in entries] == list(range(4, 2000, 5))
    assert began < column(entries, b"ts", "<u8").min() < time.monotonic_ns()
    assert [bridge.tally[name] for name in ("written", "dropped", "missed")] == [400, 0, 0]


def test_other_names_and_dtypes_with_lost_and_bad_entries(rig):
    flags = (
        "--input-stream",
        "bins",
        "--input-field",
        "x",
        "--input-dtype",
        "uint16",
        "--output-stream",
        "emg",
    )
    with (
        running_redis(rig.folder, rig.port) as server,
        bridged(rig, *flags, "--output-field", "y", "--output-dtype", "float64") as bridge,
    ):
        publish(server, [row for row in range(50) if row != 22], "bins", "x", "uint16")
        publish(server, [50], "bins", "x", "int8")
        publish(server, range(51, 100), "bins", "x", "uint16")
        entries = outputs(server, 18, "emg")
    assert_allclose(column(entries, b"y", "<f8"), expected(np.delete(REST[:20], [4, 10], axis=0)), atol=1e-4)
    assert (bridge.tally["missed"], bridge.tally["bad_entries"]) == (2, 1) and "gaps" in rig.log.read_text()


def test_falling_behind_is_reported_and_old_emg_is_not_written(rig):
    with running_redis(rig.folder, rig.port) as server, bridged(rig, "--max-lag-s", 1) as bridge:
        bridge.send_signal(signal.SIGSTOP)
        time.sleep(0.3)  # its waiting read ends, so that nothing is handed to it while it is stopped
        publish(server, range(50))
        time.sleep(1.1)
        publish(server, range(50, 60))
        time.sleep(0.1)
        bridge.send_signal(signal.SIGCONT)
        entries = outputs(server, 2)
    assert_allclose(column(entries, b"samples", "<f4"), expected(REST[:12])[10:], atol=1e-4)
    assert (bridge.tally["dropped"], bridge.tally["late"]) == (10, 2)
    assert "Behind the rig" in rig.log.read_text()


def test_it_survives_a_restart_of_redis(rig):
    with ExitStack() as first:
        server = first.enter_context(running_redis(rig.folder, rig.port))
        with bridged(rig) as bridge:
            publish(server, range(100))
            outputs(server, 20)
            first.close()
            wait_for(lambda: "Redis is away" in rig.log.read_text())
            with running_redis(rig.folder, rig.port) as server:
                publish(server, range(110, 200))
                entries = outputs(server, 18)
    truth = expected(np.delete(REST[:40], [20, 21], axis=0))[20:]
    assert_allclose(column(entries, b"samples", "<f4"), truth, atol=1e-4)
    assert bridge.tally["missed"] == 2


def test_it_survives_a_restart_of_the_service(rig):
    with running_redis(rig.folder, rig.port) as server, ExitStack() as first:
        service = first.enter_context(served(rig.folder))
        with bridged(rig, url=service.url) as bridge:
            publish(server, range(1000))
            outputs(server, 200)
            first.close()
            publish(server, range(1000, 1050))
            wait_for(lambda: "No EMG is being written" in rig.log.read_text())
            with served(rig.folder, port=service.port):
                publish(server, range(1050, 1100))
                entries = outputs(server, 210)
    assert_allclose(column(entries[200:], b"samples", "<f4"), expected(REST[:220])[210:], atol=1e-3)
    assert (bridge.tally["dropped"], bridge.tally["recoveries"]) == (10, 1)


def test_a_wrong_set_up_stops_it_with_one_line(rig, monkeypatch):
    monkeypatch.setenv("CORTEXSERVE_API_KEY", KEY)
    with Client(shared_service().url) as client:
        calibrated(client.session("set-up"))
    for name, bin_ms, words in [
        ("set-up", 10, "Redis cannot be read"),
        ("set-up", 20, "not a whole number"),
        ("misspelt", 10, "Calibrate first"),
    ]:
        arguments = command(rig, shared_service().url, name, "--input-bin-ms", bin_ms)
        result = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, timeout=60)
        assert result.returncode == 1 and words in result.stderr and result.stderr.count("\n") == 1

    with running_redis(rig.folder, rig.port) as server, bridged(rig) as bridge:
        server.set("emg", "not a stream")
        flags = "--input-bin-ms", 10, "--feedback-stream", "emg"
        arguments = command(rig, shared_service().url, "set-up", *flags)
        result = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, timeout=60)
        assert (
            result.returncode == 1 and "emg is a stream" in result.stderr and result.stderr.count("\n") == 1
        )

        publish(server, [0], dtype="int16")
        assert bridge.wait(30) == 1
    assert "Set the input dtype" in bridge.tally["detail"]


@pytest.mark.posix
def test_the_supervisor_starts_it_as_a_node_with_the_graphs_parameters(rig):
    from app.cli import dispatch

    dispatch(["brand-node", "--install", str(rig.folder / "my module")])
    binary = rig.folder / "my module" / "nodes" / "cortexserve" / "cortexserve.bin"
    start = [binary, "-n", "emg", "-i", "127.0.0.1", "-p", str(rig.port)]
    environment = os.environ | {"CORTEXSERVE_API_KEY": KEY, "PYTHONPATH": str(ROOT)}
    with Client(shared_service().url, KEY) as client:
        calibrated(client.session("node"))
    parameters = {"session": "node", "url": shared_service().url, "input_bin_ms": 10, "max_lag_s": 60}

    def load_graph(**more):
        node = {"name": "cortexserve", "nickname": "emg", "parameters": parameters | more}
        server.xadd("supergraph_stream", {"data": json.dumps({"nodes": {"emg": node}})})

    with running_redis(rig.folder, rig.port) as server, rig.log.open("wb") as log:
        load_graph(output_steam="mistyped")
        assert subprocess.run(start, env=environment, stderr=log).returncode
        load_graph(output_stream="muscles", log="INFO", reuse=True)
        with subprocess.Popen(start, env=environment, stderr=log, cwd=rig.folder) as node:
            try:
                wait_for(lambda: "Ctrl-C" in rig.log.read_text() or node.poll() is not None)
                publish(server, [*range(100), *range(105, 110)])
                entries = outputs(server, 21, "muscles")
                node.send_signal(signal.SIGINT)
                assert node.wait(15) == 0
            finally:
                node.kill()
        states = [fields[b"status"] for _, fields in server.xrange("emg_state")]
        messages = [fields[b"message"] for _, fields in server.xrange("console_logging")]
    assert_allclose(column(entries[:20], b"samples", "<f4"), expected(REST[:20]), atol=1e-4)
    assert states == [b"failed", b"initialized", b"done"]
    assert b"output-steam" in messages[0] and any(b"has gaps" in message for message in messages)
