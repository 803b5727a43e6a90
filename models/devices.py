"""Choosing the device, and saying why a GPU cannot be used."""

import logging
import os
import re
import subprocess

import torch

from cortexserve.errors import InputError

logger = logging.getLogger(__name__)

#: The oldest NVIDIA driver for each major version of CUDA.
DRIVERS = {"12": 525, "13": 580}
OTHER_BUILDS = "https://pytorch.org/get-started/locally/"


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` (CUDA if it works), `cpu` or `cuda[:n]`.

    If a GPU is present but unusable, `auto` logs why and takes the CPU, and `cuda` is refused.
    """
    name = str(name)
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d{0,1}))?", name):
        raise InputError("The device must be auto, cpu, cuda or cuda:N.")
    if name == "cpu":
        return torch.device(name)
    device = torch.device("cuda" if name == "auto" else name)
    # Under torchrun, each process must touch its own GPU alone.
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if not torch.cuda.is_available():
        problem = _why_unavailable()
    elif index >= torch.cuda.device_count():
        problem = None
    elif not (problem := _why_failing(index)):
        return device
    if name != "auto":
        raise InputError(f"{problem or f'There is no device {name} on this machine.'} Or use the device cpu.")
    if problem:
        logger.warning("%s Running on the CPU.", problem)
    return torch.device("cpu")


def _why_unavailable() -> str | None:
    """None if there is no GPU, or the user has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    card, _, driver = _installed_gpu().rpartition(", ")
    if not card and not torch.cuda.device_count():  # this count works with a driver that CUDA refuses
        return None
    unusable, cuda = f"The GPU{f' ({card})' if card else ''} cannot be used:", torch.version.cuda
    if not cuda:
        return f"{unusable} torch {torch.__version__} has no CUDA. Install a CUDA build from {OTHER_BUILDS}."
    needed = DRIVERS.get(cuda.partition(".")[0])
    if needed and driver and int(driver.partition(".")[0]) >= needed:
        return (
            f"{unusable} CUDA {cuda} does not start with driver {driver}. Check CUDA_VISIBLE_DEVICES, "
            "and restart the machine if the driver was just updated."
        )
    return (
        f"{unusable} torch {torch.__version__} is built for CUDA {cuda}, which needs "
        f"{f'NVIDIA driver {needed} or later' if needed else 'a recent NVIDIA driver'}"
        f"{f', and this machine has {driver}' if driver else ''}. "
        f"Update the driver, or install torch for an older CUDA from {OTHER_BUILDS}."
    )


def _installed_gpu() -> str:
    """The first GPU as "name, driver version", by the driver's own tool; empty if there is none."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
    found = re.search(r"^.+, \d+\.[\d.]+$", listing, re.MULTILINE)
    return found[0] if found else ""


def _why_failing(index: int) -> str | None:
    """torch calls a card available even if it holds no code for it, so only a launch can tell."""
    try:
        _launch(index)
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        if "no kernel image" not in cause:
            return f"GPU {index} cannot be used: {cause}. See with nvidia-smi whether it is full or taken."
        major, minor = torch.cuda.get_device_capability(index)
        return (
            f"The GPU ({torch.cuda.get_device_name(index)}) cannot be used: it is sm_{major}{minor}, and "
            f"torch {torch.__version__} is built for {', '.join(torch.cuda.get_arch_list())}. Install torch "
            f"for {'CUDA 12.6' if (major, minor) < (7, 5) else 'a later CUDA'} from {OTHER_BUILDS}."
        )
    return None


def _launch(index: int) -> None:
    torch.ones(2, device=f"cuda:{index}").sum().item()
