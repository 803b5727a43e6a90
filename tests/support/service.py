"""The service under test: in this process, or behind a real uvicorn on loopback."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
from starlette.testclient import TestClient

from app.main import create_app
from app.settings import Settings

ROOT = Path(__file__).parents[2]


@contextmanager
def in_process(folder, **settings):
    """A test client, with the database in `folder`."""
    settings = {"database_url": f"sqlite:///{folder}/test.db", "device": "cpu"} | settings
    with TestClient(create_app(Settings(**settings))) as client:
        yield client


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def served(folder, *flags, port=None, env=None, **popen):
    """`cortexserve serve` in another process. Yields its `url`, `port`, `process` and `log` path."""
    port = port or free_port()
    url, log = f"http://127.0.0.1:{port}", Path(folder) / f"serve-{port}.log"
    environment = os.environ | {"CORTEXSERVE_DATABASE_URL": f"sqlite:///{folder}/test.db"} | (env or {})
    command = [sys.executable, "-m", "app.cli", "serve", "--port", str(port), *map(str, flags)]
    with log.open("ab") as output:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output, **popen)
    try:
        deadline = time.monotonic() + 120
        while not _is_ready(url):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield SimpleNamespace(url=url, port=port, process=process, log=log)
    finally:
        process.kill()
        process.wait()


def _is_ready(url):
    try:
        return httpx.get(f"{url}/readyz", verify=False, trust_env=False).status_code == 200
    except httpx.TransportError:
        return False


def calibration_body(recording, emg=True):
    window = {"spikes": recording.spikes.tolist()} | ({"emg": recording.emg.tolist()} if emg else {})
    return {"windows": [window], "muscles": list(recording.muscles), "bin_size_s": recording.bin_size_s}
