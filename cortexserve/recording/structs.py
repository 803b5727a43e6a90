"""Finding one's way in a MATLAB file: its fields by name, and which of them could serve for what."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cortexserve.errors import InputError
from cortexserve.recording.files import import_extra

NAMES = "--muscle-names, --unit-ids"
SHORTEST = 16  # fewer rows than this are not a time series

# An array of numbers or of text, or a cell array of arrays of numbers.
Value = np.ndarray | list[np.ndarray]


def read_fields(path: Path) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):  # about objects, which matter only if they are named
        return dict(_flatten("", import_extra("pymatreader", "matlab").read_mat(path)))


def _flatten(path: str, value: Any) -> Iterator[tuple[str, Value | None]]:
    """Each field by its dotted path. A struct array's field is a cell array, and an object is None."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = {key: [item.get(key) for item in value] for key in value[0]}
    if isinstance(value, dict):
        for key in sorted(value):
            if not key.startswith(("__", "#")):
                yield from _flatten(f"{path}.{key}".lstrip("."), value[key])
        return
    cells = [np.asarray(_dense(item), object if isinstance(item, list) else None) for item in cells_of(value)]
    if not isinstance(value, list):
        yield path, cells[0] if cells[0].dtype.kind in "biufU" else None
    elif all(cell.dtype.kind == "U" and cell.size == 1 for cell in cells):
        yield path, np.array([cell.item() for cell in cells], str)
    else:
        yield path, cells if all(cell.dtype.kind in "biuf" for cell in cells) else None


def cells_of(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _dense(value: Any) -> Any:
    return value.toarray() if hasattr(value, "toarray") else value


def matches(held: Mapping[str, Any], name: str) -> list[str]:
    """A field may be named without the structs that hold it, and in any letter case."""
    ending = f".{name.replace('/', '.').strip('.')}".casefold()
    paths = [path for path in held if f".{path}".casefold().endswith(ending)]
    if name in paths:
        return [name]
    if len(paths) > 1:
        raise InputError(f"{name} could be any of {', '.join(paths[:20])}. Give the whole name.")
    return paths


def find(held: Mapping[str, Any], name: str) -> str:
    if not (paths := matches(held, name)):
        raise with_choices(held, f"It has no field {name}.")
    if held[paths[0]] is None:
        raise InputError(
            f"{paths[0]} is a string, a table or another object, which only MATLAB can read. Save it as "
            "numbers, or as text with cellstr()."
        )
    return paths[0]


def with_choices(held: Mapping[str, Any], text: str) -> InputError:
    """An error that lists, for each option, the fields that could serve."""
    series = {path: rows_of(held, path) for path, value in held.items() if _is_series(value)}
    longest = max(map(len, series.values()), default=0)
    roles: dict[str, list[str]] = {role: [] for role in ("--spikes", "--emg", "--times", NAMES)}
    for path, value in held.items():
        if (rows := series.get(path)) is not None and 2 * len(rows) >= longest:
            known = rows[np.isfinite(rows)]
            rising = rows.shape[1] == 1 and (np.diff(rows[:, 0]) > 0).all()
            countable = rows.shape[1] > 1 and (known >= 0).all() and len(np.unique(known)) <= 256
            role = "--times" if rising else "--spikes" if countable else "--emg"
            roles[role].append(f"{path} ({len(rows):,} × {rows.shape[1]})")
        elif isinstance(value, list) and value and all(cell.ndim < 2 for cell in value):
            roles["--spikes"].append(f"{path} (times of {len(value)} units)")
        elif isinstance(value, np.ndarray) and value.dtype.kind == "U" and value.size > 1:
            shown = ", ".join(name.strip()[:20] for name in value.ravel()[:2])
            roles[NAMES].append(f"{path} ({value.size}: {shown}, ...)")
        elif isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size == 1 and 0 < value < 1:
            roles["--times"].append(f"{path} ({value.item():g} s)")
    lines = [f"  {role}\n    " + "\n    ".join(found[:20]) for role, found in roles.items() if found]
    error = InputError(f"{text} " + ("These could serve:" if lines else "It holds no series of numbers."))
    for line in lines:
        error.add_note(line)
    return error


def _is_series(value: Value | None) -> bool:
    if isinstance(value, list):
        flat = bool(value) and all(cell.ndim == 2 for cell in value)
        return flat and any(len({cell.shape[axis] for cell in value}) == 1 for axis in (0, 1))
    return value is not None and value.dtype.kind != "U" and value.ndim < 3 and value.size >= SHORTEST


def rows_of(held: Mapping[str, Any], path: str) -> np.ndarray:
    """A field with time, its longer axis, first. Trials in a cell or struct array are put end to end."""
    if not _is_series(value := held[path]):
        raise with_choices({p: v for p, v in held.items() if p != path}, f"{path} is not a time series.")
    if isinstance(value, list):
        heights, widths = ({cell.shape[axis] for cell in value} for axis in (0, 1))
        if len(heights) == len(widths) == 1 and len(value) > 1 and max(heights) < max(widths):
            raise InputError(
                f"The trials of {path} are all shaped {value[0].shape}, so either axis could be time. "
                "Put them end to end in one matrix."
            )
        value = np.concatenate(value if len(widths) == 1 else [cell.T for cell in value])
    value = value.reshape(len(value), -1)
    return value if value.shape[0] >= value.shape[1] else value.T
