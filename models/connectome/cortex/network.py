"""The Cortex network of the model card: 226.9M parameters at its default sizes."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cortexserve.errors import InputError


@dataclass(frozen=True)
class CortexConfig:
    """`stem`, `encoder`, `classifier` and `reconstructor` are the hidden widths of those parts."""

    edges: int = 4950
    stem: int = 512
    tokens: int = 32
    width: int = 1024
    layers: int = 16
    heads: int = 16
    feedforward: int = 4096
    dropout: float = 0.3
    encoder: int = 512
    embedding: int = 256
    classifier: int = 128
    reconstructor: int = 1024

    def __post_init__(self) -> None:
        if min(size for name, size in vars(self).items() if name != "dropout") < 1:
            raise InputError("Every size of cortex must be at least 1.")
        if self.width % self.heads or not 0 <= self.dropout < 1:
            raise InputError("width must be a multiple of heads, and dropout must be below 1.")


class Cortex(nn.Module):
    """Parts are registered in the order that the data passes through them."""

    def __init__(self, config: CortexConfig) -> None:
        super().__init__()
        self.config = config
        self.positions = nn.Parameter(0.02 * torch.randn(1, config.tokens, config.width))
        self.stem = _perceptron(config.edges, config.stem, config.tokens * config.width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                config.width,
                config.heads,
                config.feedforward,
                config.dropout,
                activation="gelu",
                batch_first=True,
                norm_first=True,
            )
            for _ in range(config.layers)
        )
        self.norm = nn.LayerNorm(config.width)
        self.encoder = _perceptron(config.width, config.encoder, config.embedding)
        self.classifier = _perceptron(config.embedding, config.classifier, 1)
        self.reconstructor = _perceptron(config.embedding, config.reconstructor, config.edges)

    def forward(self, edges: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(batch, edges) to embeddings (batch, embedding), reconstructed edges and logits (batch,)."""
        tokens = self.tokenize(edges)
        for layer in self.layers:
            tokens = layer(tokens)
        return self.read_out(tokens)

    def tokenize(self, edges: Tensor) -> Tensor:
        """(batch, edges) to (batch, tokens, width)."""
        return self.stem(edges).unflatten(1, self.positions.shape[1:]) + self.positions

    def read_out(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        embeddings = self.encoder(self.norm(tokens).mean(1))
        return embeddings, self.reconstructor(embeddings), self.classifier(embeddings).squeeze(1)


def _perceptron(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))
