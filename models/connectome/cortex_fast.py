"""Cortex's forward pass for serving on a GPU. `Cortex.forward` is its oracle."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from models.connectome.cortex import Cortex

BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class _Layer(NamedTuple):
    """Each field is a weight and a bias."""

    attention_norm: tuple[Tensor, Tensor]
    attention_in: tuple[Tensor, Tensor]
    attention_out: tuple[Tensor, Tensor]
    feedforward_norm: tuple[Tensor, Tensor]
    feedforward_in: tuple[Tensor, Tensor]
    feedforward_out: tuple[Tensor, Tensor]


class FastCortex:
    """Runs the layers' products in `dtype`.

    The stem, the heads, the residual stream and LayerNorm stay in float32, where they cannot overflow.
    """

    def __init__(self, network: Cortex, dtype: torch.dtype) -> None:
        self._network, self._dtype = network, dtype
        self._layers = [self._convert(layer) for layer in network.layers]

    def _convert(self, layer: Any) -> _Layer:
        def pair(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
            return weight.detach().to(self._dtype), bias.detach().to(self._dtype)

        attention = layer.self_attn
        return _Layer(
            (layer.norm1.weight, layer.norm1.bias),
            pair(attention.in_proj_weight, attention.in_proj_bias),
            pair(attention.out_proj.weight, attention.out_proj.bias),
            (layer.norm2.weight, layer.norm2.bias),
            pair(layer.linear1.weight, layer.linear1.bias),
            pair(layer.linear2.weight, layer.linear2.bias),
        )

    def __call__(self, edges: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Takes and returns what `Cortex.forward` does."""
        tokens = self._network.tokenize(edges)
        heads = self._network.config.heads
        for layer in self._layers:
            projected = functional.linear(self._normalise(tokens, layer.attention_norm), *layer.attention_in)
            query, key, value = projected.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
            # A branch that overflows saturates, so that the stream stays finite.
            tokens = tokens + functional.linear(attended, *layer.attention_out).nan_to_num_()
            hidden = functional.linear(self._normalise(tokens, layer.feedforward_norm), *layer.feedforward_in)
            tokens = tokens + functional.linear(functional.gelu(hidden), *layer.feedforward_out).nan_to_num_()
        return self._network.read_out(tokens)

    def _normalise(self, tokens: Tensor, norm: tuple[Tensor, Tensor]) -> Tensor:
        return functional.layer_norm(tokens, tokens.shape[-1:], *norm).to(self._dtype)
