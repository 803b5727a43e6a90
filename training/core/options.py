"""What the training commands share: their common options, and settings files."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cortexserve.commandline import Parser, between
from cortexserve.errors import InputError


def training_parser(module: str, description: str | None) -> Parser:
    parser = Parser(f"python -m {module}", description)
    add = parser.add_argument
    parser.add_paths("--data", "files, or folders of them", required=True)
    add("--out", type=Path, required=True, metavar="DIR", help="the checkpoint folder to write")
    add("--steps", type=between(1), help="optimiser steps (default: the recipe's)")
    add("--seed", type=between(0, 2**32 - 1), default=0)
    add("--config", metavar="FILE", help="settings to change: a JSON file, inline JSON, or 'small'")
    parser.add_device()
    parser.add_flag("--resume", "go on with the interrupted run in --out")
    add("--push-to-hub", metavar="REPO", help="upload the checkpoint; a new repository is private")
    return parser


def read_config(config: str | None, small: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that `--config` names. `small` is the command's preset for a CPU."""
    return dict(small) if config == "small" else read_object(config, "--config", '{"layers": 2}')


def read_object(source: str | None, flag: str, example: str) -> dict[str, Any]:
    """The JSON object that an option gives, inline or in a file."""
    if source is None:
        return {}
    try:
        found = json.loads(source if source.lstrip().startswith("{") else Path(source).read_bytes())
    except ValueError as error:
        raise InputError(f"{flag} is not valid JSON: {error}.") from error
    if not isinstance(found, dict):
        raise InputError(f"{flag} must hold one JSON object, such as {example}.")
    return found


def override(settings: Mapping[str, Any], *defaults: Any) -> list[Any]:
    """Copies of the dataclasses in `defaults`, each with the settings that name one of its fields."""
    known = {name: value for default in defaults for name, value in vars(default).items()}
    for name, value in settings.items():
        if name not in known:
            raise InputError(f"There is no setting {name!r} here. Choose from: {', '.join(sorted(known))}.")
        kind = type(known[name])
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise InputError(f"The setting {name!r} must be of type {kind.__name__}, like {known[name]!r}.")
        if kind in (int, float) and not 0 <= value < float("inf"):
            raise InputError(f"The setting {name!r} must be finite and not negative.")
    return [
        dataclasses.replace(default, **{name: settings[name] for name in vars(default) if name in settings})
        for default in defaults
    ]
