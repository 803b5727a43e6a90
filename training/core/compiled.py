"""Checking an objective's compiled parts against the plain ones, before training relies on them."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from models.tuning import reason, require_agreement

logger = logging.getLogger(__name__)

# Both sides run in bf16 and round at different places. A wrong kernel is off by far more.
TOLERANCE = 0.05


def compiler_stance(objective: nn.Module, loss: Callable[[], Tensor], weights: Sequence[Tensor]) -> str:
    """What to give `torch.compiler.set_stance`: "force_eager" if the compiled parts fail or disagree.

    `loss` runs the objective on one batch. The weights, their gradients and the random state are left alone.
    """
    if not any(part._compiled_call_impl for part in objective.modules()):
        return "default"
    device, modes = weights[0].device, [(part, part.training) for part in objective.modules()]
    weights = [weight for weight in weights if weight.requires_grad]

    def loss_and_gradient(stance: str) -> tuple[Tensor, Tensor]:
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.compiler.set_stance(stance),
        ):
            value = loss()
            gradients = torch.autograd.grad(value, weights, materialize_grads=True)
        return value.detach(), torch.cat([gradient.flatten() for gradient in gradients])

    try:
        loss_and_gradient("default")
        # Compiled dropout draws other numbers, so the comparison is made without it.
        objective.eval()
        require_agreement(loss_and_gradient("default"), loss_and_gradient("force_eager"), TOLERANCE)
    except Exception as error:  # compilers and drivers raise errors of every class
        logger.warning("Training goes on without torch.compile, and so more slowly. %s", reason(error))
        return "force_eager"
    finally:
        for part, training in modes:
            part.training = training
    return "default"
