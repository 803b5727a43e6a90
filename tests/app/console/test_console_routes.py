import json
import re

import numpy as np
import pytest

from app.console.routes import FILES, FOLDER
from cortexserve.connectomes import discovery
from cortexserve.connectomes.discovery import filenames
from cortexserve.simulate.recordings import simulate_recording
from cortexserve.wire import limits
from tests.support.decoders import BIN_SIZE_S, UNITS, day, tiny_checkpoint
from tests.support.service import in_process

KEY = {"authorization": "Bearer secret"}
OWN_FILES = {name: file.read_text("utf-8") for name, file in FILES.items() if not name.startswith("vendor/")}


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    with in_process(tmp_path_factory.mktemp("console"), api_key="secret") as client:
        yield client


def test_the_page_and_its_files_need_no_key_and_carry_the_policy(keyed):
    for path, file in {
        "/": FOLDER / "index.html",
        "/docs": FOLDER / "docs/index.html",
        **{f"/console/{n}": f for n, f in FILES.items()},
    }.items():
        answer = keyed.get(path)
        assert answer.content == file.read_bytes()
        policy = answer.headers["content-security-policy"].split("; ")
        assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy)
    assert keyed.get("/console/main.js").headers["content-type"].startswith("text/javascript")


@pytest.mark.parametrize("name", ["", "vendor", "absent.js", "%2e%2e/main.py", "%2e%2e/sessions", "%00"])
def test_only_listed_files_are_served(keyed, name):
    assert keyed.get(f"/console/{name}").json()["code"] == "not_found"


def test_the_simulation_needs_the_key_and_stores_nothing(keyed):
    assert keyed.get("/simulation").status_code == 401
    first, second = (keyed.get("/simulation", headers=KEY).json() for _ in range(2))
    assert first["session_id"] != second["session_id"]
    assert keyed.get(f"/sessions/{first['session_id']}", headers=KEY).status_code == 404

    truth = simulate_recording(seconds=170, units=64, muscles=8)
    assert first["calibration"]["spikes"] + first["stream"]["spikes"] == truth.spikes.tolist()
    np.testing.assert_allclose(first["calibration"]["emg"] + first["stream"]["emg"], truth.emg, atol=6e-4)


@pytest.mark.parametrize(("step_s", "bins"), [(0.001, 2500), (1.0, 400)])
def test_the_simulation_fits_a_checkpoint_and_is_short_for_a_slow_one(tmp_path, step_s, bins):
    with in_process(tmp_path, decoder=tiny_checkpoint(tmp_path / "model", "stream")) as client:
        client.app.state.service.sessions.runner(None).step_s = step_s
        simulation = client.get("/simulation").json()
        assert np.shape(simulation["calibration"]["spikes"]) == (bins, UNITS)
        assert (simulation["muscles"], simulation["bin_size_s"]) == (list(day().muscles), BIN_SIZE_S)
        answer = client.post("/calibrate?session_id=s", json={"windows": [simulation["calibration"]]}).json()
        assert answer["r2_after"] > max(0, answer["r2_before"])


def test_no_script_writes_markup_or_names_another_host():
    for name, text in OWN_FILES.items():
        assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write|srcdoc", text), name
        assert name == "icon.svg" or "://" not in text, name


def test_every_element_that_a_script_names_is_on_the_page():
    named = {name for text in OWN_FILES.values() for name in re.findall(r'(?:byId|say)\(\s*"([\w-]+)"', text)}
    assert named
    assert named <= set(re.findall(r'id="([\w-]+)"', OWN_FILES["index.html"]))


def constant(script, name):
    return json.loads(re.sub(r",\s*]", "]", re.search(rf"const {name} = ([^;]+);", OWN_FILES[script])[1]))


def test_the_page_knows_the_readers_rules_and_the_services_limits():
    assert set(constant("connectomes/folders.js", "SKIPPED_FOLDERS")) == discovery.SKIPPED_FOLDERS
    assert set(constant("connectomes/folders.js", "EXTENSIONS")) == {
        *filenames.TABLES,
        *filenames.ARRAYS,
        *filenames.IMAGES,
    }
    assert constant("connectomes/files.js", "MOST_FILES") == limits.UPLOAD_FILES
    assert constant("connectomes/files.js", "MOST_BYTES") == limits.BINARY_BYTES
