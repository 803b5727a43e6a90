"""Connectome models to and from checkpoints."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cortexserve.atlas import Atlas, atlas_for, schaefer100
from cortexserve.errors import CheckpointError, InputError
from models.checkpoints import Checkpoint, load_checkpoint, save_checkpoint
from models.connectome.base import Arrays, ConnectomeModel
from models.connectome.cortex.model import CortexModel
from models.connectome.covariates import Term
from models.connectome.networks import Networks
from models.connectome.tangent.model import TangentModel
from models.connectome.target import Target
from models.devices import choose_device

KINDS: dict[str, type[CortexModel] | type[TangentModel]] = {"cortex": CortexModel, "tangent": TangentModel}


def load_connectome_model(source: str | Path, device: str | torch.device = "auto") -> ConnectomeModel:
    """`networks`, a checkpoint folder, or `hf://owner/repo[@revision]`. Only `cortex` uses a GPU."""
    if source == Networks.name:
        return Networks(schaefer100())
    return from_checkpoint(load_checkpoint(source), source, device)


def from_checkpoint(
    checkpoint: Checkpoint, source: str | Path, device: str | torch.device
) -> ConnectomeModel:
    """`source` names the checkpoint in errors."""
    config, tensors = checkpoint.config, checkpoint.tensors
    kind = KINDS.get(str(config.get("model")))
    if kind is None:
        raise CheckpointError(
            f"{source} holds a {config.get('model')!r} model. A connectome model is networks, or a "
            f"checkpoint of {' or '.join(KINDS)} from python -m training.abide."
        )
    chosen = choose_device(str(device) if kind is CortexModel else "cpu")
    try:
        model = kind.from_state(_atlas(config), config, tensors, chosen)
        if model.centre.shape[1] != model.atlas.n_edges:
            raise ValueError("the weights and the atlas differ in size")
        if target := config.get("target"):
            model.target = Target(target["name"], target["groups"] and tuple(target["groups"]))
        model.covariates = [Term(**term) for term in config.get("covariates", ())]
        model.reference = _group(tensors, "reference.")
        for number, name in enumerate(config["sites"]):
            model.sites[name] = _group(tensors, f"sites.{number}.")
            if model.sites[name]["offset"].shape != model.centre.shape:
                raise ValueError("a site's offset has the wrong shape")
        model.run(model.features(model.centre[:1]))
    except (KeyError, TypeError, ValueError, IndexError, RuntimeError, InputError) as error:
        raise CheckpointError(
            f"Cannot build the model in {source} ({type(error).__name__}: {str(error)[:200]}). Check that "
            "its config.json belongs to its weights, and that the device has memory to spare."
        ) from error
    model.fingerprint, model.metrics = checkpoint.fingerprint, checkpoint.metrics
    return model


def save_connectome_model(folder: Path, model: ConnectomeModel, metrics: dict[str, Any], readme: str) -> None:
    """Write a model with all its fitted statistics."""
    settings, tensors = model.state()
    groups = {"": {"centre": model.centre}, "reference.": model.reference}
    groups |= {f"sites.{number}.": site for number, site in enumerate(model.sites.values())}
    for prefix, arrays in groups.items():
        tensors |= {prefix + name: torch.tensor(array) for name, array in arrays.items()}
    atlas, usual = model.atlas, atlas_for(model.atlas.n_parcels)
    config: dict[str, Any] = {"model": model.name, "atlas": atlas.name, "parcels": atlas.n_parcels}
    config |= {"target": model.target.describe(), "covariates": [term._asdict() for term in model.covariates]}
    if atlas != usual or (atlas.centroids is None) != (usual.centroids is None):
        centroids = None if atlas.centroids is None else np.nan_to_num(atlas.centroids).tolist()
        config |= {"parcel_names": atlas.parcels, "networks": atlas.networks, "centroids": centroids}
    save_checkpoint(folder, {**config, **settings, "sites": list(model.sites)}, tensors, metrics, readme)


def _atlas(config: dict[str, Any]) -> Atlas:
    if "parcel_names" not in config:
        return atlas_for(config["parcels"])
    names, networks, centroids = config["parcel_names"], config["networks"], config["centroids"]
    if len({len(names), len(networks), len(centroids or names)}) > 1:
        raise ValueError("the atlas's lists differ in length")
    return Atlas(config["atlas"], tuple(names), tuple(networks), centroids and np.array(centroids, float))


def _group(tensors: dict[str, Tensor], prefix: str) -> Arrays:
    return {name.removeprefix(prefix): t.numpy() for name, t in tensors.items() if name.startswith(prefix)}
