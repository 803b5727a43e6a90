"""Every release must read what format version 1 wrote, and give the same answers from it.

Never regenerate the files in format_1/. They hold tiny models and calibrations made from simulated data.
"""

import base64
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from tests.support.service import in_process
from tests.support.streams import decoded

FROZEN = Path(__file__).with_name("format_1")
EXPECTED = json.loads((FROZEN / "expected.json").read_text())


@pytest.fixture
def thawed(tmp_path):
    shutil.copytree(FROZEN, tmp_path, dirs_exist_ok=True)
    for text in tmp_path.glob("*/*.base64"):
        text.with_suffix("").write_bytes(base64.decodebytes(text.read_bytes()))
    with closing(sqlite3.connect(tmp_path / "test.db")) as database:
        database.executescript((FROZEN / "database.sql").read_text())
    return tmp_path


@pytest.mark.parametrize("kind", ["linear", "stream", "cortexfm"])
def test_decoders_and_their_calibrations(thawed, kind):
    with in_process(thawed, decoder=kind if kind == "linear" else str(thawed / kind)) as client:
        for session, emg in EXPECTED["emg"][kind].items():
            found = decoded(client, session, np.array(EXPECTED["spikes"]), reuse=True, uncalibrated=True)
            np.testing.assert_allclose(found, emg, atol=1e-4)
        assert client.get("/sessions/frozen").json()["calibration"]["bins"] == 800


@pytest.mark.parametrize("kind", ["tangent", "cortex"])
def test_connectome_models_and_their_sites(thawed, kind):
    with in_process(thawed, connectome=str(thawed / kind)) as client:
        assert client.get("/abide/sites").json()["stored"] == ["clinic"]
        for site, expected in EXPECTED["connectomes"][kind].items():
            body = {"vectors": [EXPECTED["vector"]], "site": site, "values": "z", "order": "upper"}
            (subject,) = client.post("/abide/embed", json=body).json()["subjects"]
            for name, value in expected.items():
                assert (subject | subject["qc"])[name] == pytest.approx(value, rel=1e-3, abs=1e-4), name
