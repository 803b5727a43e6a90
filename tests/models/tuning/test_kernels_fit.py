"""Every launch is compiled for each generation of GPU, with none present, and held to its limits."""

import sys
from functools import cache

import pytest
import torch

from models.connectome.cortex.fast import BATCH_SIZES, FastCortex
from models.connectome.cortex.network import Cortex, CortexConfig
from models.emg.decoder import Layout
from models.emg.decoders.cortexfm.fast import CUDA_BATCH_SIZES, on_triton
from models.emg.decoders.cortexfm.network import CortexFM, CortexFMSizes
from models.emg.decoders.cortexfm.shortcut import Shortcut
from models.tuning import PathError
from tests.support.kernels import SHARED_MEMORY, TENSOR_MEMORY_COLUMNS, compiling_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux alone")

UNITS = (16, 17, 41, 64, 96, 100, 128, 255, 256, 384, 1000, 1023, 1024)


@cache
def shortcut(muscles):
    """Three layers make every kind of launch. Tensors on the meta device have a shape and no memory."""
    with torch.device("meta"):
        layout = Layout(64, tuple(map(str, range(muscles))), 0.02)
        return Shortcut(CortexFM(layout, CortexFMSizes(layers=3)).eval())


@pytest.mark.parametrize("capability", SHARED_MEMORY, ids="sm_{}".format)
@torch.no_grad()
def test_kernels_fit(capability):
    with torch.device("meta"), compiling_for(capability) as compiled:
        for muscles in range(1, 65):
            fused = on_triton(shortcut(muscles))
            for batch, units in zip((*CUDA_BATCH_SIZES, 1), UNITS, strict=True):
                fused(torch.empty(batch, 64, units))
        cortex = FastCortex(Cortex(CortexConfig(layers=1)).eval(), torch.float16, triton=True)
        for batch in BATCH_SIZES:
            cortex(torch.empty(batch, 4950))
    for kernel in compiled.values():
        assert kernel.target.arch == capability
        assert kernel.shared <= SHARED_MEMORY[capability], kernel.name
        assert (kernel.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS, kernel.name
    # No layout has a compilation of its own, so the unit counts left out above need none either.
    assert sorted(kernel.name for kernel in compiled.values()) == [
        *("_add_and_normalise", "_attend"),
        *("advance", "advance", "attend", "attend", "attend", "embed", "read"),
    ]


def test_block_sizes_follow_the_shared_memory():
    from models.emg.decoders.cortexfm.fused import blocks_for

    assert [blocks_for(limit).few["STEP"] for limit in (300_000, 232_448, 166_912, 101_376)] == [
        128,
        128,
        64,
        32,
    ]
    with pytest.raises(PathError, match="shared memory, not 65,536"):
        blocks_for(65_536)
