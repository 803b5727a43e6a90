"""Our Triton kernels on other GPUs than the one at hand, or with none."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from models.tuning import shared_memory

#: The bytes of shared memory that a block may have, by compute capability.
SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
TENSOR_MEMORY_COLUMNS = 512


@contextmanager
def compiling_for(capability):
    """Launches are compiled for that GPU and not run. Yields what was compiled, by its hash."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    limits = {"max_shared_mem": SHARED_MEMORY[capability]}
    gpu = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: f"sm_{capability}",  # a kernel keeps its compilations by device
        get_current_stream=lambda device: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: limits),
    )
    compiled, run = {}, JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        result = run(kernel, *arguments, warmup=True, **options)
        compiled[result.hash] = result.metadata

    with (
        patch.object(driver, "_active", gpu),
        patch.object(JITFunction, "run", compile_only),
        patch("torch.cuda.get_device_capability", lambda device: divmod(capability, 10)),
    ):
        yield compiled


def force_generation(monkeypatch, capability):
    """Give this GPU the block sizes of another generation, if it has the shared memory for them."""
    limit = SHARED_MEMORY[capability]
    if limit > shared_memory(torch.device("cuda", torch.cuda.current_device())):
        pytest.skip(f"this GPU has less shared memory than sm_{capability}")
    monkeypatch.setattr("models.emg.decoders.cortexfm.fast.shared_memory", lambda device: limit)
