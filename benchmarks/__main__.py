"""Time everything, beside the baselines, in one run. Name parts to run only those."""

import argparse
import logging
import os
import platform
import tempfile
from pathlib import Path

import torch

from benchmarks import gpu, live, routes, steps
from benchmarks.inputs import Inputs

PARTS = {
    "steps": steps.steps,
    "latency": live.latency,
    "capacity": live.capacity,
    "interference": live.interference,
    "decoding": routes.decoding_routes,
    "connectomes": routes.connectome_routes,
    "commands": routes.commands,
    "memory": live.memory,
    "gpu": lambda _: gpu.main([]),
}

# The client warns of each call whose subjects the benchmark's model was trained on.
logging.getLogger("cortexserve.client").setLevel(logging.ERROR)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
chosen = parser.parse_args().parts or list(PARTS)
if unknown := set(chosen) - set(PARTS):
    parser.error(f"there is no part {unknown.pop()}")
print(f"{os.cpu_count()} cores, Python {platform.python_version()}, torch {torch.__version__}")
with tempfile.TemporaryDirectory() as folder:
    inputs = Inputs(Path(folder))
    for name in chosen:
        PARTS[name](inputs)
