"""What the tuned paths share: the check that admits one, the device's limits, oneDNN and CUDA graphs."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

#: The relative errors that a tuned path may have, in float32 and in half precision.
SINGLE, HALF = 1e-4, 1e-2
# An output that happens to be near zero, such as one logit, is held to an absolute error.
SMALLEST_NORM = 0.1

Forward = Callable[[Tensor], tuple[Tensor, ...]]


@dataclass(frozen=True)
class TunedPath:
    """A faster way to compute a plain forward pass. `build` may fail, and so may what it returns."""

    name: str
    tolerance: float
    build: Callable[[], Forward]


@dataclass(frozen=True)
class Choice:
    """The path that serves, and why each faster one does not."""

    name: str
    forward: Forward
    fallbacks: dict[str, str]

    def describe(self) -> dict[str, Any]:
        return {"path": self.name, "fallbacks": dict(self.fallbacks)}


def choose_path(model: str, paths: Sequence[TunedPath], plain: Forward, batches: Sequence[Tensor]) -> Choice:
    """The first of `paths` that builds, runs and agrees with `plain` on all of `batches`, or else `plain`.

    Nothing is timed, so a machine makes the same choice at every start.
    """

    @torch.inference_mode()
    def outputs(forward: Forward) -> list[Tensor]:
        return [torch.cat(parts) for parts in zip(*map(forward, batches), strict=True)]

    expected = outputs(plain)
    fallbacks: dict[str, str] = {}
    for path in paths:
        try:
            forward = path.build()
            require_agreement(outputs(forward), expected, path.tolerance)
        except Exception as error:  # compilers and drivers raise errors of every class
            forward, fallbacks[path.name] = plain, reason(error)
            logger.warning("%s cannot use its %s path. %s", model, path.name, fallbacks[path.name])
        else:
            name = path.name
            break
    else:
        name, forward = "plain", plain
    logger.log(logging.WARNING if fallbacks else logging.INFO, "%s runs on its %s path.", model, name)
    return Choice(name, forward, fallbacks)


class PathError(Exception):
    """Why a tuned path cannot serve, as a sentence for the user."""


def require_agreement(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    for ours, plain in zip(found, expected, strict=True):
        if ours.shape != plain.shape or not ours.isfinite().all():
            raise PathError("Its output is not finite, or not of the right shape.")
        error = float((ours - plain).norm() / plain.norm().clamp(min=SMALLEST_NORM))
        if not error <= tolerance:
            raise PathError(f"It differs from the plain pass by {error:.2g}, and the limit is {tolerance:g}.")


def reason(error: Exception) -> str:
    text = str(error) if isinstance(error, PathError) else f"{type(error).__name__}: {error}"
    return " ".join(text.split())[:300]


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    """`functional.linear` on a CPU, and the exact GELU if asked for, in the oneDNN that torch includes.

    torch's own float32 products go through MKL, which has under half this speed on AMD's processors.
    """
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "gelu" if gelu else "none", [], "none")


def require_triton(device: torch.device) -> None:
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise PathError("The kernels need an Ampere or later GPU.")
    if not find_spec("triton"):
        raise PathError("Triton is not installed. torch brings it on Linux alone.")


def shared_memory(device: torch.device) -> int:
    """The bytes of shared memory that a block may have: the figure that Triton holds each launch to."""
    from triton.runtime import driver

    return driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


class Graphed:
    """A function of one batch, captured as a CUDA graph per batch size. On a CPU it is simply called.

    Rows must not affect each other: a batch is padded to the next captured size, or cut into pieces
    of the largest. Build it before serving, since no other CUDA work may run during capture, and call
    it from one thread at a time. Inputs and results are on the CPU.
    """

    def __init__(self, function: Forward, row: Tensor, batch_sizes: Sequence[int]) -> None:
        """`row` is one example input, on the device, without the batch axis."""
        self._function = function
        self._largest = max(batch_sizes)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...]]] = {}
        if row.is_cuda:
            self._input = row.expand(self._largest, *row.shape).clone()
            with torch.cuda.device(row.device), torch.inference_mode():
                self._capture(batch_sizes)

    def _capture(self, batch_sizes: Sequence[int]) -> None:
        pool = torch.cuda.graph_pool_handle()
        for size in sorted(batch_sizes, reverse=True):
            self._function(self._input[:size])  # compiles kernels and picks algorithms outside the capture
            torch.cuda.synchronize()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool):
                self._graphs[size] = graph, self._function(self._input[:size])

    @torch.inference_mode()
    def __call__(self, batch: Tensor) -> tuple[Tensor, ...]:
        if len(batch) > self._largest:
            pieces = [self(piece) for piece in batch.split(self._largest)]
            return tuple(torch.cat(outputs) for outputs in zip(*pieces, strict=True))
        if not self._graphs:
            return self._function(batch)
        graph, outputs = self._graphs[min(size for size in self._graphs if size >= len(batch))]
        self._input[: len(batch)].copy_(batch, non_blocking=True)
        graph.replay()
        return tuple(output[: len(batch)].cpu() for output in outputs)
