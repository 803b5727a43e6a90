"""Choosing the device, and replaying a function on it as CUDA graphs."""

import re
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import torch
from torch import Tensor

from cortexserve.errors import InputError


def choose_device(name: str = "auto") -> torch.device:
    """`auto` (CUDA if there is one), `cpu` or `cuda[:n]`."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise InputError("The device must be auto, cpu, cuda or cuda:N.")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"There is no device {name} on this machine. Use cpu or auto.")
    return device


def can_run_triton(device: torch.device) -> bool:
    """Our kernels need Ampere or later, and Triton, which torch brings on Linux alone."""
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and bool(find_spec("triton"))
    )


class Graphed:
    """A function of one batch, captured as a CUDA graph per batch size. On a CPU it is simply called.

    Rows must not affect each other: a batch is padded to the next captured size, or cut into pieces
    of the largest. Build it before serving, since no other CUDA work may run during capture, and call
    it from one thread at a time. Inputs and results are on the CPU.
    """

    def __init__(
        self, function: Callable[[Tensor], tuple[Tensor, ...]], row: Tensor, batch_sizes: Sequence[int]
    ) -> None:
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
