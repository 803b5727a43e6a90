"""Muon (Jordan et al., 2024): momentum, with each matrix's update made nearly orthogonal.

`torch.optim.Muon` always works in bf16, which a CPU without it emulates far too slowly, and it reads its
rate as a number, which a CUDA graph would freeze. This one also takes all its matrices in one batch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
# The quintic whose repetition takes every singular value to about 1.
NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.7750, 2.0315), 5


def orthogonalise(matrices: Tensor) -> Tensor:
    """(batch, rows, columns), with no more rows than columns."""
    first, third, fifth = NEWTON_SCHULZ
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(ITERATIONS):
        gram = matrices @ matrices.mT
        polynomial = gram.baddbmm(gram, gram, beta=third, alpha=fifth)
        matrices = matrices.baddbmm(polynomial, matrices, beta=first)
    return matrices


class Muon(torch.optim.Optimizer):
    """Each group holds matrices of one shape or its transpose, and its `lr` as a tensor."""

    def __init__(self, groups: Sequence[dict[str, Any]], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(groups, {"weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights, rate = group["params"], group["lr"]
            gradients = torch.stack([_wide(weight.grad) for weight in weights])
            state = self.state[weights[0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            ahead = gradients.lerp_(state["momentum"].lerp_(gradients, 1 - MOMENTUM), MOMENTUM)
            for weight, update in zip(weights, orthogonalise(ahead.to(self._dtype)).float(), strict=True):
                size = max(1, weight.shape[0] / weight.shape[1]) ** 0.5
                _wide(weight).mul_(1 - rate * group["weight_decay"]).addcmul_(update, rate, value=-size)


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
