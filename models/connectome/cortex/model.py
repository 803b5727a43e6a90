"""`cortex` as a connectome model: the network with its input scaling, on a device."""

from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cortexserve.atlas import Atlas
from models.connectome.base import ConnectomeModel, Output
from models.connectome.cortex.fast import BATCH_SIZES, FastCortex
from models.connectome.cortex.network import Cortex, CortexConfig
from models.connectome.networks import fill_edges
from models.tuning import HALF, SINGLE, Choice, Forward, Graphed, TunedPath, choose_path, require_triton

PLAIN_BATCH = 64
# The check at the start uses made-up subjects, about as far from the centre in Fisher z as real ones.
CHECKED_SUBJECTS, SPREAD = 3, 0.2


class CortexModel(ConnectomeModel):
    """The network takes and gives Fisher z, or with a `scale` above 0, (z − centre) / scale.

    It gives a continuous target standardised, and `units` holds that target's deviation and mean.
    """

    name = "cortex"
    units = (1.0, 0.0)

    def __init__(
        self, atlas: Atlas, centre: np.ndarray, network: Cortex, scale: float = 0.0, scored: bool = True
    ) -> None:
        super().__init__(atlas, centre)
        self.network, self.scale, self.scored = network, scale, scored
        self.device = network.positions.device
        self.embedding_width = network.config.embedding
        self._origin = torch.tensor(centre[0] * bool(scale), device=self.device)
        self._choice = Choice("plain", self._plain, {})

    @classmethod
    def from_state(
        cls, atlas: Atlas, config: dict[str, Any], tensors: dict[str, Tensor], device: torch.device
    ) -> Self:
        with torch.device("meta"):
            network = Cortex(CortexConfig(**config["sizes"]))
        if network.config.edges != atlas.n_edges:
            raise ValueError("the network and the atlas differ in size")
        weights = {
            name: tensors[f"network.{name}"].to(device, torch.float32) for name in network.state_dict()
        }
        network.load_state_dict(weights, assign=True)
        network.eval().requires_grad_(False)
        model = cls(atlas, tensors["centre"].numpy(), network, config["scale"], config["scored"])
        model.units = tuple(config.get("units", model.units))
        model.tune(gpu=device.type == "cuda")
        return model

    def tune(self, gpu: bool) -> None:
        """Serve by the fastest path that agrees with the plain pass on this device."""
        config = self.network.config

        def build(triton: bool = False) -> Forward:
            if triton:
                require_triton(self.device)
            fast = FastCortex(self.network, torch.float16 if gpu else torch.float32, triton)
            sizes = BATCH_SIZES if gpu else [PLAIN_BATCH]
            return Graphed(lambda edges: self._forward(edges, fast), self._origin, sizes)

        paths = [TunedPath("float16", HALF, build) if gpu else TunedPath("onednn", SINGLE, build)]
        if gpu and (config.width, config.heads, config.tokens) == (1024, 16, 32):
            paths.insert(0, TunedPath("triton", HALF, lambda: build(triton=True)))
        noise = torch.randn(CHECKED_SUBJECTS, config.edges, generator=torch.Generator().manual_seed(0))
        subjects = torch.tensor(self.centre[0], dtype=torch.float32) + (self.scale or SPREAD) * noise
        self._choice = choose_path(self.name, paths, self._plain, [subjects])

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        config = {"sizes": asdict(self.network.config), "scale": self.scale, "scored": self.scored}
        return config | {"units": self.units}, self.network.state_dict(prefix="network.")

    def features(self, vectors: np.ndarray) -> np.ndarray:
        return fill_edges(vectors, self.centre[0], self.atlas)[:, None]

    def standardise(self, edges: Tensor) -> Tensor:
        return (edges - self._origin) / (self.scale or 1.0)

    def _forward(self, edges: Tensor, network: Cortex | FastCortex) -> tuple[Tensor, Tensor, Tensor]:
        embeddings, reconstructions, logits = network(self.standardise(edges))
        return embeddings, reconstructions * (self.scale or 1.0) + self._origin, logits

    def _plain(self, edges: Tensor) -> tuple[Tensor, ...]:
        pieces = [self._forward(part.to(self.device), self.network) for part in edges.split(PLAIN_BATCH)]
        return tuple(torch.cat(parts).cpu() for parts in zip(*pieces, strict=True))

    @torch.inference_mode()
    def run(self, features: np.ndarray) -> Output:
        outputs = self._choice.forward(torch.tensor(features[:, 0]))
        embeddings, reconstructions, logits = (output.numpy() for output in outputs)
        return Output(embeddings, reconstructions, self._in_units(logits) if self.scored else None)

    def logits(self, features: Tensor) -> Tensor:
        if not self.scored:
            return super().logits(features)
        return self._in_units(self._forward(features[:, 0], self.network)[2])

    def _in_units(self, outputs: Any) -> Any:
        return outputs * self.units[0] + self.units[1]

    def describe(self) -> dict[str, Any]:
        return {
            **super().describe(),
            "parameters": sum(weight.numel() for weight in self.network.parameters()),
            "precision": "float16" if self._choice.name in ("triton", "float16") else "float32",
            **self._choice.describe(),
        }
