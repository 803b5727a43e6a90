"""`Shortcut` on a CPU, with every large product in oneDNN.

Windows are taken one at a time, so that a bin's result does not depend on the batch that it came in.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.emg.decoders.cortexfm.network import Layer
from models.emg.decoders.cortexfm.shortcut import Shortcut
from models.tuning import onednn_linear

# This many scores stay in the cache between their passes. Smaller blocks lose more to calls than they gain.
SCORES_AT_ONCE = 2**21


def _packed(weight: Tensor, bias: Tensor, norm: nn.LayerNorm | None = None) -> tuple[Tensor, Tensor]:
    """A linear layer in oneDNN's layout, which takes over the gain and bias of the LayerNorm before it."""
    if norm:
        weight, bias = weight * norm.weight, bias + weight @ norm.bias
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 1024), bias.detach()


class _Weights(NamedTuple):
    project: tuple[Tensor, Tensor]
    out: tuple[Tensor, Tensor]
    up: tuple[Tensor, Tensor]
    down: tuple[Tensor, Tensor]

    @classmethod
    def of(cls, layer: Layer) -> "_Weights":
        attention = layer.self_attn
        return cls(
            _packed(attention.in_proj_weight, attention.in_proj_bias, layer.norm1),
            _packed(attention.out_proj.weight, attention.out_proj.bias),
            _packed(layer.linear1.weight, layer.linear1.bias, layer.norm2),
            _packed(layer.linear2.weight, layer.linear2.bias),
        )


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attention on (heads, tokens, head width), in fewer passes over the scores than a softmax takes.

    Taking their mean from the keys leaves the shares as they are, and gives each row of scores a mean of 0.
    So its exponentials cannot all vanish, and no maximum is needed unless they overflow.
    """
    queries = torch.mul(query, math.log2(math.e) / math.sqrt(key.shape[-1]), out=query.new_empty(query.shape))
    keys = torch.sub(key, key.mean(1, keepdim=True), out=key.new_empty(key.shape))
    total, mass = torch.empty_like(queries), query.new_empty(query.shape[:2])
    rows = max(1, SCORES_AT_ONCE // key.shape[1])
    for head, values in enumerate(value.contiguous()):
        for first in range(0, query.shape[1], rows):
            block = head, slice(first, first + rows)
            shares = onednn_linear(queries[block], keys[head]).exp2_()
            torch.sum(shares, 1, out=mass[block])
            total[block] = onednn_linear(shares, values.T)
            del shares  # the next block then gets the same memory, and no fresh pages
    if not mass.max() < 1e30:
        return functional.scaled_dot_product_attention(query[None], key[None], value[None])[0]
    return total.div_(mass[..., None])


class OneDnn:
    @torch.no_grad()
    def __init__(self, shortcut: Shortcut) -> None:
        self._shortcut, self._network = shortcut, shortcut.network
        self._layers = [_Weights.of(layer) for layer in shortcut.layers]

    def __call__(self, windows: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.cat(parts) for parts in zip(*map(self._decode, windows.split(1)), strict=True))

    def _decode(self, window: Tensor) -> tuple[Tensor, Tensor]:
        network, sizes = self._network, self._network.sizes
        spikes = network.spike_tokens(window)
        tokens = torch.cat([spikes[0], self._shortcut.emg_tokens[0]])
        for layer in self._layers:
            wanted = slice(-network.muscle_count if layer is self._layers[-1] else 0, None)
            if layer is self._layers[0]:
                attended = self._shortcut.attend_first(spikes)[0, :, wanted]
            else:
                packed = onednn_linear(functional.layer_norm(tokens, [sizes.width]), *layer.project)
                query, key, value = packed.unflatten(1, (3, sizes.heads, -1)).permute(1, 2, 0, 3)
                attended = attend(query[:, wanted], key, value)
            tokens = onednn_linear(attended.transpose(0, 1).flatten(1), *layer.out).add_(tokens[wanted])
            hidden = onednn_linear(functional.layer_norm(tokens, [sizes.width]), *layer.up, gelu=True)
            tokens += onednn_linear(hidden, *layer.down)
        return network.read(network.backbone.norm(tokens[None]))
