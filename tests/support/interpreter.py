"""Prints each kernel configuration's relative errors against the plain pass, in Triton's interpreter.

It is a program, since TRITON_INTERPRET=1 must be set before Triton is imported.
"""

import json

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from models.connectome.cortex.fast import FastCortex
from models.connectome.cortex.network import Cortex, CortexConfig
from models.emg.decoder import Layout
from models.emg.decoders.cortexfm.fused import BLOCKS, Fused
from models.emg.decoders.cortexfm.network import CortexFM, CortexFMSizes
from models.emg.decoders.cortexfm.shortcut import Shortcut

#: Units, muscles, layers and batch. A batch of 1 and a larger one have different block sizes.
EACH_CONFIGURATION = [(41, 1, 3, 1), (16, 2, 2, 2)]
#: Muscles in two groups and in three. Grouping is the same in every configuration.
ONCE = [(1024, 17, 2, 1), (96, 33, 2, 2)]


def widened(block):
    if block.dtype.scalar == tl.bfloat16:
        return (block.data.astype(np.uint32) << 16).view(np.float32)
    return block.data.astype(np.float32)


def dot(_, left, right, total, *options):
    """The interpreter's own multiplies the bits of bfloat16 numbers as integers."""
    return interpreter.TensorHandle(widened(left) @ widened(right) + total.data, total.dtype.scalar)


def narrow(data, source, target, rounding, convert=interpreter._convert_float):
    """The interpreter's own truncates to bfloat16, where a GPU rounds."""
    if (source, target) != (tl.float32, tl.bfloat16):
        return convert(data, source, target, rounding)
    return torch.tensor(data).bfloat16().view(torch.uint16).numpy()


def disturbed(network, noise):
    for weight in network.parameters():
        weight += noise * torch.randn_like(weight)
    return network.eval()


def errors(found, expected):
    return [float((ours - plain).norm() / plain.norm()) for ours, plain in zip(found, expected, strict=True)]


def cortexfm(blocks, units, muscles, layers, batch):
    layout = Layout(units, tuple(map(str, range(muscles))), 0.02)
    network = disturbed(CortexFM(layout, CortexFMSizes(layers=layers)), 0.05)
    network.emg_tokenizer.muscles *= 20  # so that a muscle in the wrong place shows
    network.emg_head[3].bias += 2  # a lone output near zero would have no meaningful relative error
    windows = torch.randn(batch, 64, units)
    fused = Fused(Shortcut(network), batch, blocks)
    (found,) = fused(windows)
    return errors(found.split([192, muscles], dim=1), network.decode(windows))


def cortex():
    network = disturbed(Cortex(CortexConfig(edges=45, stem=16, layers=1, feedforward=64)), 0.03)
    edges = torch.randn(2, 45)
    return errors(FastCortex(network, torch.float16, triton=True)(edges), network(edges))


if __name__ == "__main__":
    interpreter.InterpreterBuilder.create_dot, interpreter._convert_float = dot, narrow
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    cases = [(limit, case) for limit in BLOCKS for case in EACH_CONFIGURATION]
    cases += [(max(BLOCKS), case) for case in ONCE]
    results = {f"cortexfm {limit} {case}": cortexfm(BLOCKS[limit], *case) for limit, case in cases}
    print(json.dumps(results | {"cortex": cortex()}))
