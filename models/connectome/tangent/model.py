"""`tangent`: a linear score in tangent space, with an embedding from principal components of the edges."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cortexserve.atlas import Atlas
from models.connectome.base import ConnectomeModel, Output
from models.connectome.networks import fill_edges
from models.connectome.tangent.space import map_eigenvalues, to_tangent


class TangentModel(ConnectomeModel):
    """`components` is (width, edges). `weights` holds one weight per tangent coordinate, then the bias.

    Without `weights` there is no score, and the features leave out the tangent space. `whitened` puts
    that space at `mean_matrix`, and otherwise it is at the identity.
    """

    name = "tangent"
    explain_steps, explain_batch = 2, 128

    def __init__(
        self,
        atlas: Atlas,
        centre: np.ndarray,
        components: np.ndarray,
        mean_matrix: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        whitened: bool = True,
    ) -> None:
        super().__init__(atlas, centre)
        self.components, self.mean_matrix, self.weights = components, mean_matrix, weights
        self.embedding_width = len(components)
        self.scored = weights is not None
        self._whitener = None
        if mean_matrix is not None and whitened:
            self._whitener = map_eigenvalues(mean_matrix, lambda values: values**-0.5)

    @classmethod
    def from_state(
        cls, atlas: Atlas, config: dict[str, Any], tensors: dict[str, Tensor], device: torch.device
    ) -> Self:
        names = ("centre", "components", "mean_matrix", "weights")[: 4 if config["scored"] else 2]
        arrays = {name: tensors[name].numpy() for name in names}
        return cls(atlas, whitened=config.get("whitened", True), **arrays)

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        arrays = {"components": self.components, "mean_matrix": self.mean_matrix, "weights": self.weights}
        tensors = {name: torch.tensor(array) for name, array in arrays.items() if array is not None}
        return {"scored": self.scored, "whitened": self._whitener is not None}, tensors

    def features(self, vectors: np.ndarray) -> np.ndarray:
        edges = fill_edges(vectors, self.centre[0], self.atlas)
        if self.mean_matrix is None:
            return edges[:, None]
        return np.stack([edges, to_tangent(edges, np.isnan(vectors), self.mean_matrix, self._whitener)], 1)

    def run(self, features: np.ndarray) -> Output:
        centred = features - self.centre
        embeddings = centred[:, 0] @ self.components.T
        logits = None if self.weights is None else centred[:, 1] @ self.weights[:-1] + self.weights[-1]
        return Output(embeddings, embeddings @ self.components + self.centre[0], logits)

    @property
    def gradient(self) -> np.ndarray | None:
        return None if self.weights is None else np.outer([0, 1], self.weights[:-1]).astype(np.float32)
