"""Which of a foreign file's tensors is which of ours: by the key map, by name, or by order."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn

from cortexserve.errors import CheckpointError, InputError

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]
#: Loads the foreign weights into a network, and says where they came from.
Fill = Callable[[nn.Module], dict[str, Any]]
TRANSPOSED = ".T"


def match_tensors(
    ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor], key_map: Mapping[str, str]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Their tensors under our names and shapes, and the key map that says so. Every tensor is used once."""
    wanted = {name: tuple(tensor.shape) for name, tensor in ours.items()}
    offered = {name: tuple(tensor.shape) for name, tensor in theirs.items()}
    given = _checked(key_map, wanted, offered)
    found = given | _match(_without(wanted, given), _without(offered, given.values()))
    sources = {n: source for n, source in found.items() if n in given or _is_sure(n, source, wanted, offered)}
    if len(sources) != len(wanted) or len(sources) != len(offered):
        left = _without(wanted, sources), _without(offered, sources.values())
        raise _unmatched(*left, key_map, len(sources))
    tensors, used = {}, {}
    for name, shape in wanted.items():
        source = sources[name]
        turned = key_map.get(name, source) != source or _core(offered[source]) != _core(shape)
        tensor = theirs[source].reshape(_core(offered[source]))
        tensors[name] = (
            (tensor.T if turned else tensor).reshape(shape).clone(memory_format=torch.contiguous_format)
        )
        used[name] = source + TRANSPOSED * turned
    return tensors, used


def _without(shapes: Shapes, names: Iterable[str]) -> dict[str, Shape]:
    taken = set(names)
    return {name: shape for name, shape in shapes.items() if name not in taken}


def _core(shape: Shape) -> Shape:
    """A shape without the batch axis that a table may carry, and a scalar as one value."""
    return _core(shape[1:]) if len(shape) > 2 and shape[0] == 1 else shape or (1,)


def _is_table(name: str) -> bool:
    """A bare parameter of ours may be an nn.Embedding there, or an nn.Linear, which holds it transposed."""
    return not name.endswith(("weight", "bias"))


def _fits(name: str, shape: Shape, other: Shape) -> bool:
    return _core(other) == _core(shape) or (_is_table(name) and _core(other) == _core(shape)[::-1])


def _is_sure(name: str, source: str, ours: Shapes, theirs: Shapes) -> bool:
    shape = _core(ours[name])
    either_way = _is_table(name) and len(shape) == 2 and shape[0] == shape[1] and source.endswith("weight")
    return _fits(name, ours[name], theirs[source]) and not either_way


def _match(ours: Shapes, theirs: Shapes) -> dict[str, str]:
    named = _by_name(ours, theirs)
    in_order = dict(zip(ours, theirs, strict=False))
    if (
        len(ours) == len(theirs)
        and len(set(ours.values())) > 1  # Tensors of one shape are in order whichever is which.
        and named.items() <= in_order.items()
        and all(_fits(name, ours[name], theirs[source]) for name, source in in_order.items())
    ):
        return in_order
    choices = _choices(_without(ours, named), _without(theirs, named.values()))
    claims = Counter(source for sources in choices.values() for source in sources)
    return named | {name: one[0] for name, one in choices.items() if len(one) == 1 == claims[one[0]]}


def _by_name(ours: Shapes, theirs: Shapes) -> dict[str, str]:
    """The tensors that have our names after the commonest prefix, such as `model.`, and fit."""
    prefixes = Counter(other.removesuffix(name) for name in ours for other in theirs if other.endswith(name))
    prefix = max(prefixes, key=prefixes.__getitem__, default="")
    return {
        name: source
        for name, shape in ours.items()
        for source in (prefix + name, f"{prefix}{name}.weight")
        if source in theirs and _fits(name, shape, theirs[source])
    }


def _choices(ours: Shapes, theirs: Shapes) -> dict[str, list[str]]:
    return {
        name: [source for source, other in theirs.items() if _fits(name, shape, other)]
        for name, shape in ours.items()
    }


def _checked(key_map: Mapping[str, str], ours: Shapes, theirs: Shapes) -> dict[str, str]:
    """The key map, without its marks of transposition."""
    given: dict[str, str] = {}
    for name, value in key_map.items():
        source = str(value) if str(value) in theirs else str(value).removesuffix(TRANSPOSED)
        if name not in ours:
            raise InputError(
                f"The key map's {name!r} is no tensor of ours. Ours are the keys, theirs the values."
            )
        if source not in theirs:
            raise InputError(f"The key map gives {value!r} for {name}, but the file has no such tensor.")
        if source in given.values():
            raise InputError(f"The key map uses {source} twice.")
        turned_fits = len(_core(ours[name])) == 2 and _core(theirs[source])[::-1] == _core(ours[name])
        if not (_fits(name, ours[name], theirs[source]) if value == source else turned_fits):
            raise InputError(
                f"The key map gives {value}, stored as {theirs[source]}, for {name} {ours[name]}."
            )
        given[name] = source
    return given


def _unmatched(ours: Shapes, theirs: Shapes, key_map: Mapping[str, str], matched: int) -> CheckpointError:
    """What is left on each side goes in the error's notes, or a key map to edit if one can help."""
    counts = f"{matched} tensors match, but {len(ours)} of ours and {len(theirs)} of the file's do not."
    sizes = [sorted(sorted(_core(shape)) for shape in shapes.values()) for shapes in (ours, theirs)]
    if sizes[0] == sizes[1]:
        error = CheckpointError(
            f"{counts} Save the map below as a file and give it as --key-map. Leave one name in each value, "
            f"with {TRANSPOSED} after it to transpose a square nn.Linear. Entries that are then in our order "
            "can be removed.",
            "unmatched_tensors",
        )
        likeliest = {
            name: " | ".join(get_close_matches(name, sources, n=6, cutoff=0))
            for name, sources in _choices(ours, theirs).items()
        }
        error.add_note(json.dumps({**key_map, **likeliest}, indent=2))
        return error
    error = CheckpointError(
        f"{counts} The shapes differ, so no key map can help. Check --model, that --data has the model's "
        "units, muscles or parcels, and give other sizes with --config. If the file holds several sets of "
        "weights, pick one with --entry.",
        "unmatched_tensors",
    )
    for title, shapes in {"Ours, not filled:": ours, "The file's, not used:": theirs}.items():
        if shapes:
            error.add_note("\n  ".join([title, *(f"{name} {shape}" for name, shape in shapes.items())]))
    return error
