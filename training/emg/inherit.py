"""Going on from a checkpoint. New units and muscles come after its own, which all keep their places."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import nn

from cortexserve.errors import InputError
from cortexserve.recording import Recording, match_names
from models.checkpoints import fingerprint
from models.emg.decoders.loading import DecoderModel, TrainedDecoder
from models.emg.decoders.stream import Stream
from models.emg.decoding import features_of
from training.emg.data import EmgData, in_layout, unit_columns
from training.emg.provenance import training_is_listed

logger = logging.getLogger(__name__)


def with_its_sizes(settings: Mapping[str, Any], start: DecoderModel) -> dict[str, Any]:
    sizes = asdict(start.sizes)
    fixed = [name for name in sizes if "dropout" not in name]
    if changed := [name for name in fixed if settings.get(name, sizes[name]) != sizes[name]]:
        raise InputError(f"--from keeps the checkpoint's sizes: leave {', '.join(changed)} out of --config.")
    return sizes | dict(settings)


def inherited_data(recordings: Sequence[Recording], start: DecoderModel, device: torch.device) -> EmgData:
    """The recordings, which share one layout, in the checkpoint's layout with their own additions."""
    first, old = recordings[0], start.layout
    columns = unit_columns(first, old, "the checkpoint of --from")
    layout = replace(old, muscles=_extended(old.muscles, first.muscles))
    if old.unit_ids and first.unit_ids:
        unit_ids = _extended(old.unit_ids, first.unit_ids)
        layout = replace(layout, units=len(unit_ids), unit_ids=unit_ids)
    grown = [replace(in_layout(one, layout), bin_size_s=old.bin_size_s) for one in recordings]
    data = EmgData(grown, start.scaling, start.emg_units)
    absent = np.empty(0, int) if columns is None else np.flatnonzero(columns < 0)
    for name, values in vars(data.statistics).items():
        values[absent] = getattr(start.statistics, name)[absent]
    _keep_absent_muscles(data, start, device)
    return data


def _extended(old: Sequence[str], new: Sequence[str]) -> tuple[str, ...]:
    return (*old, *compress(new, match_names(old, new) < 0))


def _keep_absent_muscles(data: EmgData, start: DecoderModel, device: torch.device) -> None:
    """Teach them the checkpoint's own output, or they would drift as the features under them change."""
    absent = np.flatnonzero(~data.known.any(0).numpy())
    if len(absent):
        names = ", ".join(data.layout.muscles[muscle] for muscle in absent)
        logger.warning("The recordings lack %s, which are kept as the checkpoint decodes them.", names)
        inputs = data.inputs[:, : start.layout.units].contiguous().numpy()
        _, taught = features_of(TrainedDecoder(start, device), start.layout, inputs)
        data.emg[:, absent] = torch.from_numpy(taught[:, absent])
        data.known[:, absent] = data.known.any(1, keepdim=True) & torch.from_numpy(~data.validation)[:, None]


@torch.no_grad()
def take_weights(network: nn.Module, start: DecoderModel) -> None:
    if isinstance(network, Stream):
        # A new unit has no effect, and a new muscle stays at its mean, until they are learnt.
        for weight in (network.embed.weight, *network.emg_head.parameters()):
            weight.zero_()
    own = network.state_dict()
    for name, tensor in start.network.state_dict().items():
        own[name][tuple(map(slice, tensor.shape))] = tensor


def lineage(start: DecoderModel, recordings: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """What the new checkpoint's `training` takes over, above all the bins that must never be scored."""
    earlier = start.training.get("recordings", [])
    return {
        "from": fingerprint(start.tensors()),
        "recordings": [*earlier, *(entry for entry in recordings if entry not in earlier)],
        "unlisted_recordings": not training_is_listed(start.training),
    }
