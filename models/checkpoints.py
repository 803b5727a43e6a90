"""The checkpoint format: a folder or Hub repository of JSON, safetensors and a README."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cortexserve.errors import CheckpointError
from cortexserve.files import replacing
from models import hub

FORMAT_VERSION = 1
CONFIG, WEIGHTS, METRICS, README = "config.json", "model.safetensors", "metrics.json", "README.md"


@dataclass(frozen=True)
class Checkpoint:
    """`config["model"]` names the kind of model; `tensors` holds its weights and fitted statistics."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]
    metrics: dict[str, Any]
    fingerprint: str


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """A hash of the tensors themselves, since the bytes of a safetensors file are not stable."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def save_checkpoint(
    folder: Path,
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    metrics: Mapping[str, Any],
    readme: str,
) -> None:
    """Write a checkpoint. Each file is replaced atomically, and `config.json` comes last."""
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with replacing(folder / WEIGHTS) as scratch:
        # safetensors writes for the owner alone, which a container's user could not read.
        scratch.touch()
        usual_mode = scratch.stat().st_mode
        save_file(on_cpu, scratch, metadata={"fingerprint": fingerprint(on_cpu)})
        scratch.chmod(usual_mode)
    texts = {
        METRICS: json.dumps(metrics, indent=2, allow_nan=False),
        README: readme,
        CONFIG: json.dumps({**config, "format_version": FORMAT_VERSION}, indent=2),
    }
    for name, text in texts.items():
        with replacing(folder / name) as scratch:
            scratch.write_text(text.rstrip() + "\n", encoding="utf-8")


def load_checkpoint(source: str | Path) -> Checkpoint:
    """Read a checkpoint from a folder or from `hf://owner/repo[@revision]`, onto the CPU."""
    source = str(source)
    on_hub = source.startswith(hub.PREFIX)
    folder = hub.download(source, [CONFIG, WEIGHTS, METRICS]) if on_hub else Path(source).expanduser()
    if not (folder / CONFIG).is_file():
        raise CheckpointError(
            f"{source} is not a checkpoint: give a built-in's name, a folder that holds {CONFIG}, "
            "or hf://owner/repo."
        )
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        if not isinstance(config, dict) or config.get("format_version") != FORMAT_VERSION:
            raise CheckpointError(
                f"{source} is not in checkpoint format {FORMAT_VERSION}. Upgrade cortexserve if a later "
                "release wrote it; convert other tools' files with python -m training.import_checkpoint."
            )
        metrics = json.loads((folder / METRICS).read_bytes())
        with safe_open(folder / WEIGHTS, "pt") as file:
            # Copies, since a mapped file cannot be replaced on Windows, and changes under us elsewhere.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            stated = (file.metadata() or {}).get("fingerprint")
    except (OSError, ValueError, SafetensorError) as error:
        raise CheckpointError(f"{source} is truncated or damaged ({error}). Fetch it again.") from error
    found = fingerprint(tensors)
    if stated not in (None, found):
        raise CheckpointError(f"The weights of {source} differ from their checksum. Fetch it again.")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise CheckpointError(f"The weights of {source} hold NaN or infinity. Train the model again.")
    return Checkpoint(config, tensors, metrics, found)


def push_checkpoint(folder: Path, repository: str) -> str:
    """Upload the checkpoint's four files, and nothing else in the folder. Returns its `hf://` name."""
    return hub.upload(folder, [CONFIG, WEIGHTS, METRICS, README], repository)
