"""The tensors in someone else's .ckpt or .pt file, read without running any of its code."""

import argparse
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cortexserve.errors import CheckpointError
from models import hub

# Containers of settings that Lightning files hold, which are read as plain dictionaries.
SETTINGS_CLASSES = (
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "pathlib._local.PosixPath",
    "pathlib._local.WindowsPath",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "lightning.pytorch.utilities.parsing.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
)


def locate(source: str) -> Path:
    """A path as it is, or `hf://owner/repo[@revision]/file` once it is downloaded."""
    if not source.startswith(hub.PREFIX):
        if not (path := Path(source).expanduser()).is_file():
            raise CheckpointError(f"There is no file {source}. Give a .ckpt or .pt, or hf://owner/repo/file.")
        return path
    parts = source.removeprefix(hub.PREFIX).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise CheckpointError(
            "Name a file on the Hub as hf://owner/repo/file or hf://owner/repo@revision/file."
        )
    return hub.download(f"{hub.PREFIX}{parts[0]}/{parts[1]}", [parts[2]]) / parts[2]


def read_tensors(path: Path, entry: str | None = None) -> dict[str, Tensor]:
    """The file's weights in their order, as float32. `entry` picks one of several sets in it."""
    try:
        with torch.serialization.safe_globals(_plain_data()):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # zip and pickle each fail in their own ways on damaged bytes
        if found := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise CheckpointError(
                f"{path} holds the Python object {found[1][:100]}, and loading that could run code. "
                "Ask its author for torch.save(model.state_dict(), path).",
                "unsafe_pickle",
            ) from None
        raise CheckpointError(
            f"{path} is damaged, or is not a torch file of plain tensors. If it is a Git LFS pointer or cut "
            "short, download it again."
        ) from error
    sets = _weight_sets(content) if isinstance(content, dict) else {}
    if not sets:
        raise CheckpointError(f"{path} holds no named tensors. Give a Lightning checkpoint or a state dict.")
    if entry is not None and entry not in sets:
        raise CheckpointError(f"{path} has no entry {entry!r}. It has: {', '.join(list(sets)[:20])}.")
    if entry is not None or len(sets) == 1:
        tensors = sets[entry or next(iter(sets))]
    else:
        tensors = {f"{top}.{name}".rstrip("."): t for top, one in sets.items() for name, t in one.items()}
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_complex():
            raise CheckpointError(f"{name} in {path} is not an array of plain numbers.")
        # A view can claim far more values than the file holds.
        if tensor.numel() * tensor.element_size() > tensor.untyped_storage().nbytes():
            raise CheckpointError(f"{name} in {path} is larger than its data.")
        if not tensor.float().isfinite().all():
            raise CheckpointError(f"{name} in {path} holds NaN or infinity, so its training had diverged.")
    return {name: tensor.detach().float() for name, tensor in tensors.items()}


def _weight_sets(content: dict[Any, Any]) -> dict[str, dict[str, Tensor]]:
    """The dictionaries of tensors at the top, and arrays beside them, which may be an input scaling.

    An optimiser's state is nested deeper, and a lone number beside the weights is a metric.
    """
    if _all_tensors(content):
        content = {"state_dict": content}
    sets = {}
    for key, value in content.items():
        if _all_tensors(value):
            sets[str(key)] = {str(name): tensor for name, tensor in value.items()}
        elif isinstance(value, np.ndarray) and value.size > 1 and value.dtype.kind == "f":
            sets[str(key)] = {"": torch.tensor(value.astype(np.float32))}
        elif isinstance(value, Tensor) and value.numel() > 1 and value.is_floating_point():
            sets[str(key)] = {"": value}
    return sets


def _all_tensors(value: object) -> bool:
    return isinstance(value, dict) and bool(value) and all(isinstance(one, Tensor) for one in value.values())


class _Settings:
    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def _plain_data() -> list[Any]:
    """What may be unpickled besides tensors: numpy's numbers, in both its spellings, and settings."""
    builders = {"scalar": np.float64().__reduce__()[0], "_reconstruct": np.zeros(1).__reduce__()[0]}
    return [
        np.ndarray,
        np.dtype,
        argparse.Namespace,
        *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
        *(
            (make, f"numpy.{core}.multiarray.{name}")
            for name, make in builders.items()
            for core in ("core", "_core")
        ),
        *((_Settings, name) for name in SETTINGS_CLASSES),
    ]
