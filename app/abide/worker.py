"""A connectome worker's side of the service: its model, and how it takes on a request."""

import mmap
import pickle
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import safetensors.numpy
import safetensors.torch

from app.abide.folders import needing_room
from app.abide.reading import read_request
from app.abide.requests import Sent
from cortexserve.cohort import Files
from models.checkpoints import Checkpoint, load_checkpoint
from models.connectome import ConnectomeModel, load_connectome_model
from models.connectome.base import Arrays
from models.connectome.loading import from_checkpoint
from models.connectome.networks import Networks

Options = TypeVar("Options")


def model_loader(source: str, device: str) -> Callable[[], ConnectomeModel]:
    """What each worker calls. The source is read once, here, so a later worker gets the same weights.

    They wait in a file without a name, which the system may drop from memory and removes when we end.
    """
    if source == Networks.name:
        return partial(load_connectome_model, source, device)
    checkpoint = load_checkpoint(source)
    with needing_room(), tempfile.TemporaryFile() as file:
        file.write(safetensors.torch.save(checkpoint.tensors))
        file.flush()
        weights = pickle.PickleBuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return partial(_load, replace(checkpoint, tensors={}), weights, source, device)


def _load(checkpoint: Checkpoint, weights: Any, source: str, device: str) -> ConnectomeModel:
    return from_checkpoint(replace(checkpoint, tensors=safetensors.torch.load(weights)), source, device)


@dataclass
class Job(Generic[Options]):
    """A request once it has been read. `stored` holds the sites that the service has fetched for it."""

    options: Options
    files: Files
    wants_npy: bool
    folder: Path | None = None  # An upload's, which the service removes whatever becomes of the worker.
    stored: dict[str, bytes] | None = None

    def sites(self, model: ConnectomeModel) -> dict[str, Arrays]:
        """The stored sites that the subjects name. Ask before long work, since the job may start again."""
        names = {name for name in self.files.cohort.sites if name is not None and name not in model.sites}
        if names and self.stored is None:
            raise Paused(names, pickle.dumps(self, protocol=5))
        return {name: safetensors.numpy.load(data) for name, data in (self.stored or {}).items()}


@dataclass
class Paused(Exception):
    """A job that needs `sites` from the database. It is pickled, so that the service never unpacks it."""

    sites: set[str]
    job: bytes


Work = Callable[[ConnectomeModel, Job[Any]], Any]


def begin(model: ConnectomeModel, work: Work, sent: Sent) -> Any:
    """The result of `work`, or `Paused`."""
    try:
        return work(model, Job(*read_request(sent, model.atlas), sent.folder))
    except Paused as paused:
        return paused


def resume(model: ConnectomeModel, work: Work, job: bytes, stored: dict[str, bytes]) -> Any:
    return work(model, replace(pickle.loads(job), stored=stored))
