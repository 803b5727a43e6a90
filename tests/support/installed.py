"""A new user's first steps with an installed copy, from a folder that holds none of the source."""

import json
import subprocess
from contextlib import contextmanager

from cortexserve.simulate.cohorts import simulate_cohort
from tests.support.processes import answers, connect, wait_until
from tests.support.service import ROOT
from tests.support.streams import SPIKES, calibrated, decoded, exchange, is_close, offline, open_stream

KEY = "correct-horse"


@contextmanager
def started(command, folder, environment, port):
    """Yields a client that has the key. The server is then stopped as Docker would stop it."""
    url = f"http://127.0.0.1:{port}"
    process = subprocess.Popen(command, cwd=folder, env=environment | {"CORTEXSERVE_API_KEY": KEY})
    try:
        wait_until(lambda: process.poll() is not None or answers(url))
        with connect(url, KEY) as client:
            yield client
        process.terminate()
        process.wait(60)
    finally:
        process.kill()


def use_both_services_and_the_console(client):
    calibrated(client, "s")
    assert is_close(decoded(client, "s", SPIKES[:10]), offline(SPIKES[:10]))
    with open_stream(str(client.base_url).rstrip("/"), "s", key=KEY) as stream:
        assert is_close(exchange(stream, 10, SPIKES[10:20])[0], offline(SPIKES[:20])[10:])

    vectors = simulate_cohort(12, sites=1).vectors.tolist()
    subjects = client.post("/abide/embed", json={"vectors": vectors}).json()["subjects"]
    assert len({json.dumps(subject["embedding"]) for subject in subjects}) == 12

    console = ROOT / "app" / "console"
    assert client.get("/").content == (console / "index.html").read_bytes()
    for file in [*console.rglob("*.js"), *console.rglob("*.css"), *console.rglob("*.svg")]:
        assert client.get(f"/console/{file.relative_to(console).as_posix()}").content == file.read_bytes()
