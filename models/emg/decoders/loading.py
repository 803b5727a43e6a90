"""Trained decoders: from a checkpoint to something that serves, and back."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cortexserve.errors import CheckpointError, InputError
from models.checkpoints import fingerprint, load_checkpoint, save_checkpoint
from models.devices import choose_device
from models.emg.decoder import Adaptable, Calibration, Decoder, Layout, Readout
from models.emg.decoders.cortexfm.fast import CortexFMStepper
from models.emg.decoders.cortexfm.network import CortexFM, CortexFMSizes
from models.emg.decoders.linear import LinearDecoder
from models.emg.decoders.stream import Stream, StreamSizes, StreamStepper
from models.emg.scaling import SCALINGS, UnitStatistics

KINDS: dict[str, tuple[Any, Any, Any]] = {
    "cortexfm": (CortexFM, CortexFMSizes, CortexFMStepper),
    "stream": (Stream, StreamSizes, StreamStepper),
}


@dataclass(frozen=True)
class EmgUnits:
    """From the network's output to the training data's units (× `scale` + `mean`), and their range."""

    scale: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class DecoderModel:
    """All that a decoder's checkpoint holds.

    `scaling` is a key of `SCALINGS`, `statistics` are pooled over the training days, and `training` says
    how the weights were made, including which bins they were fitted on.
    """

    kind: str
    layout: Layout
    sizes: CortexFMSizes | StreamSizes
    network: CortexFM | Stream
    scaling: str
    statistics: UnitStatistics
    emg_units: EmgUnits
    training: dict[str, Any]

    def tensors(self) -> dict[str, Tensor]:
        fitted = {
            f"{group}.{name}": torch.tensor(array, dtype=torch.float32)
            for group in ("statistics", "emg_units")
            for name, array in vars(getattr(self, group)).items()
        }
        return {f"network.{name}": tensor for name, tensor in self.network.state_dict().items()} | fitted

    def save(self, folder: Path, metrics: Mapping[str, Any], readme: str) -> None:
        config = {
            "model": self.kind,
            **asdict(self.layout),
            "sizes": asdict(self.sizes),
            "scaling": self.scaling,
            "training": self.training,
        }
        save_checkpoint(folder, config, self.tensors(), metrics, readme)


def load_model(source: str | Path) -> DecoderModel:
    """Read a decoder's checkpoint from a folder or the Hub, onto the CPU."""
    checkpoint = load_checkpoint(source)
    config, tensors = checkpoint.config, checkpoint.tensors
    if config.get("model") not in list(KINDS):
        raise CheckpointError(f"{source} is not a decoder: its model must be one of {', '.join(KINDS)}.")

    def arrays(group: str, kind: Any) -> Any:
        return kind(*(tensors[f"{group}.{field.name}"].numpy().copy() for field in fields(kind)))

    network_class, sizes_class, _ = KINDS[config["model"]]
    try:
        layout, sizes = Layout.from_json(config), sizes_class(**config["sizes"])
        network = network_class(layout, sizes).eval()
        prefix = "network."
        network.load_state_dict(
            {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
        )
        if config["scaling"] not in SCALINGS:
            raise KeyError("scaling")
        statistics, emg_units = arrays("statistics", UnitStatistics), arrays("emg_units", EmgUnits)
        return DecoderModel(
            config["model"],
            layout,
            sizes,
            network,
            config["scaling"],
            statistics,
            emg_units,
            config["training"],
        )
    except (KeyError, TypeError, RuntimeError, InputError) as error:
        problem = " ".join(str(error).split())[:300]
        raise CheckpointError(f"The weights of {source} do not fit its config.json: {problem}") from error


class TrainedDecoder:
    """A `Decoder` that runs a trained model on its tuned path."""

    def __init__(self, model: DecoderModel, device: torch.device) -> None:
        stepper = KINDS[model.kind][2](model.network, device)
        self.model, self._device = model, device
        self.start, self.advance, self.slice_bins = stepper.start, stepper.advance, stepper.slice_bins
        self.adaptable: Adaptable | None = stepper if isinstance(stepper, StreamStepper) else None
        self.scaling: Any = SCALINGS[model.scaling]
        self.name, self.fingerprint = model.kind, fingerprint(model.tensors())
        units = model.emg_units
        weights = np.zeros((model.network.feature_count, len(model.layout.muscles)), np.float32)
        readout = Readout(units.scale, weights, units.mean, units.low, units.high)
        self.uncalibrated: Calibration | None = Calibration(
            model.layout, model.statistics, self.scaling(model.statistics), readout, model.layout.units
        )
        self.description: dict[str, Any] = {
            "model": model.kind,
            "parameters": sum(weight.numel() for weight in model.network.parameters()),
            "device": stepper.device,
            **(stepper.choice.describe() if isinstance(stepper, CortexFMStepper) else {}),
            **asdict(model.layout),
        }

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process builds its own tuned path, from the same weights."""
        return TrainedDecoder, (self.model, self._device), {"name": self.name}


def load_decoder(source: str | Path, device: str | torch.device = "auto") -> Decoder:
    """`linear`, a checkpoint folder, or `hf://owner/repo[@revision]`, on `auto`, `cpu` or `cuda[:n]`."""
    if source == "linear":
        return LinearDecoder()
    if source in KINDS and not Path(source).exists():
        raise CheckpointError(
            f"{source} needs weights: train it with python -m training.pretrain --model {source}, "
            "and give the checkpoint's folder."
        )
    return TrainedDecoder(load_model(source), choose_device(str(device)))
