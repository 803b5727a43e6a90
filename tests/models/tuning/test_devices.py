"""Machines with an unusable GPU, as torch and nvidia-smi show them."""

import pytest
import torch

from cortexserve.errors import InputError
from models import devices
from models.devices import choose_device


@pytest.fixture
def machine(monkeypatch):
    def set_up(listing="", cuda="13.0", available=False, count=0, launch_error=None, capability=(7, 0)):
        def launch(index):
            if launch_error:
                raise RuntimeError(f"CUDA error: {launch_error}\nFor debugging consider...")

        for name in ("CUDA_VISIBLE_DEVICES", "LOCAL_RANK"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(devices, "_installed_gpu", lambda: listing)
        monkeypatch.setattr(devices, "_launch", launch)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Some card")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])

    return set_up


NO_IMAGE = {"available": True, "count": 1, "launch_error": "no kernel image is available"}
UNUSABLE = {
    "needs NVIDIA driver 580 or later, and this machine has 535.183.01": {"listing": "RTX 3090, 535.183.01"},
    "needs NVIDIA driver 525 or later. Update the driver": {"count": 1, "cuda": "12.6"},
    "has no CUDA. Install a CUDA build": {"listing": "RTX 4090, 581.15", "cuda": None},
    "restart the machine": {"listing": "L4, 580.65.06"},
    "is built for sm_75, sm_90. Install torch for CUDA 12.6": NO_IMAGE,
    "Install torch for a later CUDA": NO_IMAGE | {"capability": (12, 0)},
    "out of memory. See with nvidia-smi": NO_IMAGE | {"launch_error": "out of memory"},
}


@pytest.mark.parametrize("message", UNUSABLE)
def test_an_unusable_gpu_is_explained_by_auto_and_refused_by_cuda(machine, caplog, message):
    machine(**UNUSABLE[message])
    assert choose_device("auto") == torch.device("cpu")
    assert message in caplog.text and "Running on the CPU" in caplog.text
    for name in ("cuda", "cuda:0", torch.device("cuda")):
        with pytest.raises(InputError, match=message):
            choose_device(name)


def test_a_missing_or_hidden_gpu_is_no_cause_for_a_warning(machine, caplog, monkeypatch):
    machine()
    assert choose_device() == torch.device("cpu")
    machine("RTX 3090, 535.183.01")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device() == torch.device("cpu")
    assert not caplog.text
    with pytest.raises(InputError, match="no device cuda on this machine"):
        choose_device("cuda")


def test_a_working_gpu_is_chosen_by_text_or_by_device(machine):
    machine(available=True, count=2)
    assert choose_device() == torch.device("cuda")
    assert choose_device("cuda:1") == choose_device(torch.device("cuda", 1)) == torch.device("cuda", 1)
    assert choose_device(torch.device("cpu")) == torch.device("cpu")
    for name, message in (("cuda:2", "no device cuda:2"), ("gpu", "must be"), ("cuda:01", "must be")):
        with pytest.raises(InputError, match=message):
            choose_device(name)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (
            "echo 'Tesla V100-SXM2-16GB, 535.183.01'; echo 'Tesla T4, 535.183.01'",
            "Tesla V100-SXM2-16GB, 535.183.01",
        ),
        ("echo 'No devices were found'; exit 6", ""),
    ],
)
@pytest.mark.posix
@pytest.mark.posix
def test_the_first_gpu_is_read_from_nvidia_smi(tmp_path, monkeypatch, script, expected):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert devices._installed_gpu() == ""
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert devices._installed_gpu() == expected
