"""Convert someone else's .ckpt or .pt of CortexFM or Cortex, if it can reconstruct your data."""

import argparse
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cortexserve.commandline import Parser
from cortexserve.errors import InputError
from training.core.options import read_config, read_object


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser("python -m training.import_checkpoint", __doc__)
    add = parser.add_argument
    add("source", metavar="FILE", help="a path, or hf://owner/repo[@revision]/file")
    add("--model", choices=("cortexfm", "cortex"), required=True)
    parser.add_paths("--data", "recordings or a cohort to check on", required=True)
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder for the checkpoint")
    add("--config", metavar="FILE", help="sizes other than the card's: a JSON file or inline JSON")
    add("--key-map", metavar="FILE", help='JSON of {"our tensor": "their tensor"}, where needed')
    add("--entry", metavar="NAME", help="the set of weights to take, if the file holds several")
    parser.add_paths("--trained-on", "cortexfm: never score these", default=())
    add("--phenotype", type=Path, metavar="TABLE", help="cortex: diagnosis and site by subject")
    add("--offsets", choices=("all", "controls", "none"), default="all", help="cortex: as in training.abide")
    parser.add_device()
    options = parser.parse_args(arguments)
    if options.trained_on if options.model == "cortex" else options.phenotype:
        raise InputError("--trained-on is for cortexfm, and --phenotype for cortex.")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    settings = read_config(options.config, {})
    key_map = read_object(options.key_map, "--key-map", '{"our tensor": "their tensor"}')
    from torch import nn

    from models.devices import choose_device
    from training.evaluate.setup import check_empty
    from training.import_checkpoint.files import locate, read_tensors
    from training.import_checkpoint.matching import match_tensors

    check_empty(options.out)
    device, path = choose_device(options.device), locate(options.source)
    theirs = read_tensors(path, options.entry)

    def fill(network: nn.Module) -> dict[str, Any]:
        tensors, used = match_tensors(network.state_dict(), theirs, key_map)
        network.load_state_dict(tensors, assign=True)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return {"file": path.name, "sha256": digest, "key_map": used}

    if options.model == "cortexfm":
        from training.import_checkpoint.cortexfm import convert
    else:
        from training.import_checkpoint.cortex import convert
    scores = convert(fill, settings, options, device)
    figures = (
        f"{name} {value:.3f}" if isinstance(value, float) else f"{name} {value}"
        for name, value in scores.items()
    )
    print(f"Used all {len(theirs)} tensors and wrote {options.out}: {', '.join(figures)}.")
