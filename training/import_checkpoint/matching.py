"""Which of a foreign file's tensors is which of ours, when the names are unknown.

Dotted names show which tensors share a module. A module of ours is looked for by the shapes that it holds,
the largest first, and its parts are then looked for inside what was found. Look-alikes are told apart only
by an equal name, by their numbering, or by a whole module whose shapes come in exactly our order.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from cortexserve.errors import CheckpointError, InputError

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]
TRANSPOSED = ".T"
LISTED = 60


def match_tensors(
    ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor], key_map: Mapping[str, str]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Their tensors under our names and shapes, and the key map that says so. Every tensor is used once."""
    wanted = {name: tuple(tensor.shape) for name, tensor in ours.items()}
    offered = {name: tuple(tensor.shape) for name, tensor in theirs.items()}
    given = _checked(key_map, wanted, offered)
    found = _match(wanted, offered, "", whole=True)
    found = {name: source for name, source in found.items() if source not in given.values()} | given
    found |= _match(_without(wanted, found), _without(offered, found.values()), "", whole=False)
    sources = {n: source for n, source in found.items() if n in given or _is_sure(n, source, wanted, offered)}
    if len(sources) != len(wanted) or len(sources) != len(offered):
        left = _without(wanted, sources), _without(offered, sources.values())
        raise CheckpointError(_listing(*left, key_map, len(sources)), "unmatched_tensors")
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


def _signature(shapes: Shapes) -> frozenset[tuple[Shape, int]]:
    return frozenset(Counter(tuple(sorted(_core(shape))) for shape in shapes.values()).items())


def _modules(shapes: Shapes) -> dict[str, dict[str, Shape]]:
    """Every module and single tensor with what it holds. Of wrappers around one thing, the outermost."""
    members: dict[str, dict[str, Shape]] = defaultdict(dict)
    for name, shape in shapes.items():
        parts = name.split(".")
        for depth in range(len(parts) + 1):
            members[".".join(parts[:depth])][name] = shape
    outermost = {tuple(held): module for module, held in reversed(members.items())}
    return {module: members[module] for module in reversed(outermost.values())}


def _parts(shapes: Shapes, module: str) -> list[dict[str, dict[str, Shape]]]:
    """The direct parts of one of our modules, look-alikes together and the largest first."""
    parts: dict[str, dict[str, Shape]] = defaultdict(dict)
    for name, shape in shapes.items():
        parts[".".join(name.split(".")[: module.count(".") + 1 + bool(module)])][name] = shape
    alike: dict[object, dict[str, dict[str, Shape]]] = defaultdict(dict)
    for part, held in parts.items():
        alike[_signature(held)][part] = held
    return sorted(alike.values(), key=lambda group: -len(next(iter(group.values()))))


def _match(ours: Shapes, theirs: Shapes, module: str, whole: bool) -> dict[str, str]:
    """Those of `ours`, the tensors of `module`, that can be found among `theirs` beyond doubt.

    Order counts only in a `whole` module: leftovers of one shape are in order whichever is which.
    """
    if len(ours) == len(theirs) == 1:
        return dict(zip(ours, theirs, strict=True))
    found: dict[str, str] = {}
    groups = [] if module in ours else _parts(ours, module)
    for _ in range(2):  # what was in doubt may be the only one left after the others
        for group in groups:
            left = {part: rest for part, held in group.items() if (rest := _without(held, found))}
            if left:
                found |= _match_alike(left, _without(theirs, found.values()), whole and left == group)
    twins = any(len(g) > 1 and not _numbered(list(g)) and len(next(iter(g.values()))) > 2 for g in groups)
    if len(found) < len(ours) == len(theirs) and whole and not twins:
        in_order = dict(zip(ours, theirs, strict=True))
        fits = all(_fits(name, ours[name], theirs[source]) for name, source in in_order.items())
        if fits and found.items() <= in_order.items():
            return in_order
    return found


def _match_alike(parts: Mapping[str, Shapes], theirs: Shapes, whole: bool) -> dict[str, str]:
    """Find one part, or several that hold the same shapes."""
    first = next(iter(parts))
    signature = _signature(parts[first])
    candidates = {name: held for name, held in _modules(theirs).items() if _signature(held) == signature}
    if not candidates:
        # They may lie loose in a larger module there. Then look-alikes would take each other's tensors.
        return _match(parts[first], theirs, first, whole) if len(parts) == 1 else {}
    if len(candidates) != len(parts):
        return {}
    by_name = {name.rpartition(".")[2]: name for name in candidates}
    names = [part.rpartition(".")[2] for part in parts]
    if len(parts) == 1:
        order = list(candidates)
    elif sorted(names) == sorted(by_name):
        order = [by_name[name] for name in names]
    elif _numbered(list(parts)) and _numbered(list(candidates)):
        order = sorted(candidates, key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
    else:
        return {}
    found: dict[str, str] = {}
    for part, candidate in zip(parts, order, strict=True):
        found |= _match(parts[part], candidates[candidate], part, whole)
    return found


def _numbered(names: Sequence[str]) -> bool:
    return len({re.sub(r"\d+", "#", name) for name in names}) == 1


def _checked(key_map: Mapping[str, str], ours: Shapes, theirs: Shapes) -> dict[str, str]:
    """The key map, without its marks of transposition."""
    given: dict[str, str] = {}
    for name, value in key_map.items():
        source = value if value in theirs else value.removesuffix(TRANSPOSED)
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


def _listing(ours: Shapes, theirs: Shapes, key_map: Mapping[str, str], matched: int) -> str:
    lines = [f"{matched} tensors match, but {len(ours)} of ours and {len(theirs)} of the file's do not."]
    for title, shapes in {"Ours, not filled:": ours, "The file's, not used:": theirs}.items():
        entries = [f"  {name} {shape}" for name, shape in shapes.items()]
        more = [f"  and {len(entries) - LISTED} more"] * (len(entries) > LISTED)
        lines += [title, *entries[:LISTED], *more] if entries else []
    if _signature(ours) != _signature(theirs):
        lines.append(
            "The shapes differ, so no key map can help. Check --model, that --data has the model's units, "
            "muscles or parcels, and give other sizes with --config. If the file holds several sets of "
            "weights, pick one with --entry."
        )
        return "\n".join(lines)
    choices = {
        name: " | ".join([source for source, other in theirs.items() if _fits(name, shape, other)][:6])
        for name, shape in ours.items()
    }
    lines.append(
        "Shapes and order do not settle these. Leave one name in each value, with .T after it to transpose "
        "a square nn.Linear, save this as a file and give it as --key-map:"
    )
    return "\n".join([*lines, json.dumps({**key_map, **choices}, indent=2)])
