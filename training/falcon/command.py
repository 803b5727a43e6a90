"""FALCON M1: bundle a decoder with each day's calibration, and run the challenge's evaluator on it."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from cortexserve.commandline import Parser, between
from cortexserve.errors import InputError


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser("python -m training.falcon", __doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    bundle = commands.add_parser("bundle", help="calibrate every day, and write all that a submission needs")
    add = bundle.add_argument
    add("--decoder", required=True, help="linear, a checkpoint folder, or hf://owner/repo[@revision]")
    bundle.add_paths("--data", "the dandiset, or its prepared copy", required=True)
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add("--labels", choices=("auto", "all", "none"), default="auto", help="the days whose EMG is fitted")
    add("--calibration-seconds", type=between(1e-3, 1e6), default=300.0, help="the most EMG to fit (300)")
    evaluate = commands.add_parser("run", help="run FalconEvaluator on a bundle")
    add = evaluate.add_argument
    add("--bundle", type=Path, required=True, metavar="DIR")
    add("--data", type=Path, default=os.environ.get("EVAL_DATA_PATH", "."), help="the dandiset or its parent")
    add("--phase", choices=("minival", "test"), default="minival", help="minival by default")
    add("--evaluation", choices=("local", "remote"), default="local", help="remote is for EvalAI")
    add("--batch-size", type=int, choices=range(1, 5), default=4, help="files decoded side by side (4)")
    bundle.add_device()
    evaluate.add_device()
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    (_bundle if options.command == "bundle" else _run)(options)


def _bundle(options: argparse.Namespace) -> None:
    from models.devices import choose_device
    from training.falcon.bundle import write_bundle

    device = choose_device(options.device)
    manifest = write_bundle(
        options.decoder, options.data, options.out, device, options.labels, options.calibration_seconds
    )
    for day, fit in manifest["days"].items():
        r2 = fit["cross_validated_r2"]
        print(
            f"{day}: {fit['bins']} bins, " + ("spikes only" if r2 is None else f"cross-validated R² {r2:.3f}")
        )
    print(f"Wrote {options.out}.")


def _run(options: argparse.Namespace) -> None:
    if not find_spec("falcon_challenge"):
        raise InputError("This needs falcon-challenge: run `pip install 'cortexserve[falcon]'`.")
    from training.falcon.decoder import CortexFMFalconDecoder, run_evaluator

    decoder = CortexFMFalconDecoder(options.bundle, batch_size=options.batch_size, device=options.device)
    if metrics := run_evaluator(decoder, options.data, options.phase, options.evaluation == "remote"):
        print(json.dumps(metrics, indent=2))
    if options.phase == "minival":
        print("Minival is in-sample: it checks the workflow, and is no measure of accuracy.", file=sys.stderr)
