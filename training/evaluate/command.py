"""Score and compare decoders on recordings, never on a bin that one was fitted on."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cortexserve.commandline import Parser, between
from cortexserve.errors import InputError
from training.evaluate import METHODS


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser("python -m training.evaluate", __doc__)
    add = parser.add_argument
    add(
        "--decoder",
        nargs="+",
        action="extend",
        default=[],
        metavar="[NAME=]SOURCE",
        help="linear, a checkpoint folder, or hf://owner/repo[@revision]; none scores what records decoded",
    )
    parser.add_paths("--data", "recordings, or folders of them", required=True)
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder for the results")
    add("--methods", nargs="+", choices=METHODS, default=METHODS, metavar="NAME", help=", ".join(METHODS))
    add("--calibration-seconds", type=between(1e-3, 1e6), default=60.0, help="the start to fit on (60)")
    add("--tuning-steps", type=between(1), default=200, help="optimiser steps of each fine-tuning (200)")
    parser.add_flag("--save-tuned", "write each fine-tuned checkpoint to DIR/METHOD")
    parser.add_device()
    options = parser.parse_args(arguments)
    options.methods = [method for method in METHODS if method in options.methods]
    if not options.decoder:
        options.methods, options.calibration_seconds = ["recorded"], 0.0
    return options


def named_sources(words: Sequence[str]) -> dict[str, str]:
    """A source without a name is called after its last part. A name is also that of a folder of results."""
    sources: dict[str, str] = {}
    for word in words:
        if named := re.fullmatch(r"(\w[\w.-]*)=(.+)", word):
            name, source = (word, word) if Path(word).exists() else named.groups()
        else:
            name, source = re.sub(r"[^\w.-]", "_", Path(word).resolve().name), word
        if name.casefold() in map(str.casefold, sources):
            raise InputError(f"Two decoders are called {name}: name each, as in --decoder new={source}.")
        sources[name] = source
    return sources


def main(arguments: Sequence[str] | None = None) -> dict[str, Any]:
    """Returns the report that it writes as results.json."""
    options = parse(arguments)
    sources = named_sources(options.decoder) or {"recorded": "linear"}
    from training.evaluate.scoring import evaluate

    return evaluate(sources, options)
