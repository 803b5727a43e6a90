"""The main job through a real server: fetch by Hub name, calibrate, and decode bin by bin."""

import os

import httpx
import numpy as np
import pytest
import torch
from safetensors.numpy import load

from models.emg.decoder import Layout
from models.emg.decoders.cortexfm.network import CortexFMSizes
from tests.support.decoders import day, tiny_model
from tests.support.hub import hub_environment, running_hub
from tests.support.service import ROOT, calibration_body, served

CALIBRATION_BINS = 400
SMALL = CortexFMSizes(width=16, heads=2, layers=2, feedforward=32, positions=64)
# Python runs this at the start of each of the server's processes.
BREAK_THE_FASTEST_PATHS = """
from models.emg.decoders.cortexfm import fast, onednn
onednn.attend = lambda query, key, value: query
fast.shared_memory = lambda device: 49_152
"""


def serve_and_compare(folder, recording, sizes, device, broken, bins=12):
    """What /models says of the decoder, and the served EMG's relative error against the plain pass."""
    layout = Layout(recording.spikes.shape[1], recording.muscles, recording.bin_size_s)
    model = tiny_model("cortexfm", layout, sizes, noise=0.03)
    model.save(folder / "weights", {}, "# A test model")
    (folder / "sitecustomize.py").write_text(BREAK_THE_FASTEST_PATHS if broken else "")
    spikes = recording.spikes[CALIBRATION_BINS : CALIBRATION_BINS + bins]
    with running_hub() as hub:
        hub.publish_folder("lab/cortexfm", folder / "weights")
        env = hub_environment(hub, folder / "home") | {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}
        with (
            served(folder, "--decoder", "hf://lab/cortexfm", "--device", device, env=env) as server,
            httpx.Client(base_url=server.url, params={"session_id": "rig"}, timeout=600) as client,
        ):
            body = calibration_body(recording[:CALIBRATION_BINS])
            assert client.post("/calibrate", params={"force": True}, json=body).json()["applied"]
            answers = [client.post("/decode", json={"spikes": [row]}).json() for row in spikes.tolist()]
            fitted = load(client.get("/sessions/rig/calibration").content)
            described = client.get("/models").json()["decoder"]

    inputs = ((np.sqrt(spikes, dtype=float) - fitted["root_mean"]) / (fitted["root_deviation"] + 0.2)).clip(
        -4, 4
    )
    history = torch.tensor(np.pad(inputs, [(sizes.window - 1, 0), (0, 0)]), dtype=torch.float32)
    with torch.no_grad():
        features, own = model.network.decode(history.unfold(0, sizes.window, 1).mT)
    expected = features.numpy() @ fitted["weights"] + own.numpy() * fitted["scale"] + fitted["bias"]
    expected = expected.clip(fitted["low"], fitted["high"])
    found = np.concatenate([answer["emg"] for answer in answers])
    assert expected.std(axis=0).max() > 0.01 * expected.std()
    return described, np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("device", "sizes", "paths", "tolerance"),
    [
        ("cpu", SMALL, ["onednn"], 1e-4),
        ("cpu", SMALL, ["onednn", "float32"], 1e-4),
        pytest.param("cuda", CortexFMSizes(), ["triton"], 1e-2, marks=pytest.mark.gpu),
        pytest.param("cuda", CortexFMSizes(), ["triton", "float16"], 1e-2, marks=pytest.mark.gpu),
    ],
)
def test_served_bins_equal_the_plain_pass_even_if_the_fastest_path_fails(
    tmp_path, device, sizes, paths, tolerance
):
    described, error = serve_and_compare(tmp_path, day(1), sizes, device, broken=len(paths) > 1)
    assert [*described["fallbacks"], described["path"]] == paths
    assert error < tolerance
