"""One optimiser step: AdamW and Muon with warm-up and cosine decay, clipping and weight averaging."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn

from cortexserve.errors import InputError
from training.core.compiled import compiler_stance
from training.core.muon import Muon

STEPS_BEFORE_CAPTURE = 3


@dataclass(frozen=True)
class Schedule:
    """`average` is the share of the run that the saved weights are averaged over; 0 saves the last.

    `cpu_bf16` lets a CPU that has bf16 instructions use them, as a GPU always does.
    """

    steps: int
    batch_size: int
    warmup_steps: int
    weight_decay: float
    gradient_clip: float = 1.0
    average: float = 0.0
    validate_every: int = 250
    save_every_s: float = 30.0
    cpu_bf16: bool = False

    def __post_init__(self) -> None:
        if min(self.steps, self.batch_size, self.validate_every) < 1:
            raise InputError("steps, batch_size and validate_every must be at least 1.")

    def rate_factor(self, step: int) -> float:
        """The share of the peak learning rate at a step, counted from 0."""
        warmup = min(self.warmup_steps, self.steps // 2)
        if step < warmup:
            return (step + 1) / warmup
        return 0.5 * (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup)))


def cpu_has_bf16() -> bool:
    """Without these instructions, or with oneDNN kept from them, bf16 is emulated and slower than float32."""
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class Stepper:
    """Trains `objective`, a module that turns a batch into named losses, the total under "loss".

    On one GPU the whole step runs in bf16 and is replayed as a CUDA graph, so the objective must keep its
    shapes fixed and never read a tensor's value. Under torchrun each process takes its share of the batch.
    Groups marked "muon" are trained by Muon, and the others by AdamW.
    Compiled parts of the objective are checked on the first batch, and run uncompiled if they fail.
    """

    def __init__(
        self, objective: nn.Module, groups: Sequence[dict[str, Any]], schedule: Schedule, device: torch.device
    ) -> None:
        self.schedule, self.device = schedule, device
        self._on_gpu = device.type == "cuda"
        self._objective = self._unwrapped = objective
        self._stance = "default"
        if distributed.is_initialized():
            self._objective = nn.parallel.DistributedDataParallel(objective, find_unused_parameters=True)
        self._bf16 = self._on_gpu or (schedule.cpu_bf16 and cpu_has_bf16())
        groups = sorted(groups, key=lambda group: "muon" in group)
        self.peak_rates = [group["lr"] for group in groups]
        self.weights: list[Tensor] = [weight for group in groups for weight in group["params"]]
        groups = [{**group, "lr": torch.tensor(group["lr"], device=device)} for group in groups]
        decay, plain = schedule.weight_decay, [group for group in groups if "muon" not in group]
        self.optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(plain, weight_decay=decay, fused=True, capturable=self._on_gpu)
        ]
        if matrices := groups[len(plain) :]:
            self.optimizers.append(Muon(matrices, decay, torch.bfloat16 if self._bf16 else torch.float32))
        self.averages = [weight.detach().clone() for weight in self.weights] if schedule.average else []
        self._steps_taken = 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: int, batch: Sequence[Tensor]) -> dict[str, Tensor]:
        """Take step number `step`. The losses returned are overwritten by the next call."""
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        for group, peak in zip(groups, self.peak_rates, strict=True):
            group["lr"].fill_(peak * self.schedule.rate_factor(step))
        self._steps_taken += 1
        if distributed.is_initialized():
            batch = [part[distributed.get_rank() :: distributed.get_world_size()] for part in batch]
        elif self._on_gpu and self._steps_taken > STEPS_BEFORE_CAPTURE:
            return self._replay(batch)
        batch = [part.to(self.device) for part in batch]
        if self._steps_taken == 1:
            objective = self._unwrapped
            self._stance = compiler_stance(
                objective, lambda: self._run(objective, batch)["loss"], self.weights
            )
        return self._update(batch)

    def _run(self, objective: nn.Module, batch: Sequence[Tensor]) -> dict[str, Tensor]:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16, cache_enabled=False):
            return objective(*batch)

    def _update(self, batch: Sequence[Tensor]) -> dict[str, Tensor]:
        self._unwrapped.zero_grad()
        with torch.compiler.set_stance(self._stance):
            losses = self._run(self._objective, batch)
        losses["loss"].backward()
        if self.schedule.gradient_clip:
            nn.utils.clip_grad_norm_(self.weights, self.schedule.gradient_clip)
        for optimizer in self.optimizers:
            optimizer.step()
        if self.averages:
            share = 1 / max(1.0, self.schedule.average * self.schedule.steps)
            with torch.no_grad():
                torch._foreach_lerp_(self.averages, self.weights, share)
        return {name: loss.detach() for name, loss in losses.items()}

    def _replay(self, batch: Sequence[Tensor]) -> dict[str, Tensor]:
        if self._graph is None:
            self._batch = [part.to(self.device, copy=True) for part in batch]
            self._unwrapped.zero_grad()
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._losses = self._update(self._batch)
        for fixed, part in zip(self._batch, batch, strict=True):
            fixed.copy_(part, non_blocking=True)
        self._graph.replay()
        return self._losses

    @torch.no_grad()
    def swap_averages(self) -> None:
        """Exchange the live weights and their running averages, in place. A second call undoes it."""
        for weight, average in zip(self.weights, self.averages, strict=False):
            live = weight.clone()
            weight.copy_(average)
            average.copy_(live)
