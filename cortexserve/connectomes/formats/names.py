"""What the names over a table's columns say about which parcel is where."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import takewhile

import numpy as np

from cortexserve.atlas import SCHAEFER, Atlas, atlas_for, schaefer100, schaefer_table
from cortexserve.errors import InputError

NETWORK = "vis(?:cent|peri)?|(?:sommot|dorsattn|salventattn|limbic|cont|default)[abc]?|temppar"
HEMISPHERE = re.compile(rf"(?<![a-z])(?:left|right|[lr]h?)(?![a-z])|[lr]h(?=_?(?:{NETWORK}))")
SCHAEFER_NAME = re.compile(rf"(?:{NETWORK})[a-z]*(?:(?<=s)2_)?\d+")  # One region is called S2.
SHARE_PLACED = 0.8  # With fewer of an atlas's parcels, or over a twentieth more, a file is of another.
NUMBERED = re.compile(r"(\D*?)(\d{1,9})(?:\.0*)?\W*")
BACKGROUND = re.compile(r"background|medial.?wall|unknown", re.IGNORECASE)


@dataclass(frozen=True)
class Placement:
    """Column `columns[i]` of the file is parcel `parcels[i]`. With `by_name`, that settles the order."""

    columns: np.ndarray
    parcels: np.ndarray
    by_name: bool


@cache
def _namings() -> list[dict[str, int]]:
    """Each naming is matched as a whole: the revision of 2019 gave some old names to other parcels."""
    namings = ("name", "name_17", "old_name", "old_name_17")
    return [
        {schaefer_names(row[naming])[0]: place for place, row in enumerate(schaefer_table())}
        for naming in namings
    ]


def _split(label: str) -> tuple[list[str], str]:
    """A label's hemispheres, as l or r, and the rest of it in lower case."""
    words = re.sub(r"[\W_]+", "_", label.lower())
    return [side[0] for side in HEMISPHERE.findall(words)], HEMISPHERE.sub("_", words)


@lru_cache(maxsize=8192)
def schaefer_names(label: str) -> tuple[str, ...]:
    """The Schaefer names in a label, spelled one way, and without a prefix such as `atlas.7Networks_`."""
    sides, rest = _split(re.sub(r"\([-\d,. ]+\)", "", label))  # CONN adds coordinates.
    found = SCHAEFER_NAME.findall(re.sub(r"(?<!\d)_+", "", rest))
    return tuple(side + name.replace("_", "") for side, name in zip(sides, found, strict=False))


def _keys(labels: Sequence[str]) -> list[str]:
    """Any atlas's names without their punctuation, the prefix that all share, or a hemisphere's spelling."""
    sides, rests = zip(*map(_split, labels), strict=True)
    words = [[word for word in rest.split("_") if word] for rest in rests]
    places = zip(*(one[:-1] for one in words), strict=False)
    shared = len(list(takewhile(lambda place: len(set(place)) == 1, places)))
    return ["".join([*side, ":", *one[shared:]]) for side, one in zip(sides, words, strict=True)]


def _match(names: Sequence[str]) -> np.ndarray | None:
    for naming in _namings():
        if naming.keys() >= set(names):
            return np.array([naming[name] for name in names])
    return None


def numbers_of(labels: Sequence[str]) -> list[int] | None:
    """The numbers in labels such as `1`, `#2` or `ROI_3`, if all are one prefix and a number."""
    matches = [NUMBERED.fullmatch(label.strip().lstrip("# ")) for label in labels]
    if not all(matches) or len({match[1].lower() for match in matches if match}) > 1:
        return None
    return [int(match[2]) for match in matches if match]


def is_schaefer100(labels: Sequence[str]) -> bool:
    names = [name for label in labels for name in schaefer_names(label)]
    return len(names) > 50 and _match(names) is not None


def has_names(atlas: Atlas) -> bool:
    return not atlas.parcels[0].startswith("parcel_")


def atlas_named(labels: Sequence[str]) -> Atlas:
    """An atlas of these parcels. Schaefer's names, at any size, give the networks too."""
    found = [re.search(rf"(?<![a-z])({NETWORK})(?![a-z])", label, re.IGNORECASE) for label in labels]
    networks = [match[0] if match else "other" for match in found]
    known = 2 * networks.count("other") < len(labels)
    return Atlas(f"parcels{len(labels)}", tuple(labels), tuple(networks if known else ["all"] * len(labels)))


@lru_cache(maxsize=16)
def atlas_of(labels: tuple[str, ...]) -> Atlas:
    """The atlas that a file's labels describe by themselves."""
    if is_schaefer100(labels):
        return schaefer100()
    numbers = numbers_of([label for label in labels if not BACKGROUND.search(label)])
    if not numbers:
        is_named = len(labels) != 100 and len(set(labels) - {""}) == len(labels)
        return atlas_named(labels) if is_named else atlas_for(len(labels))
    plain = atlas_for(len(numbers))
    if len(numbers) == 100 or _place_numbers(numbers, list(range(1, 101))) is not None:
        return schaefer100()
    if len(set(numbers)) < len(numbers) or _has_no_gaps(numbers):
        return plain
    return replace(plain, parcels=tuple(f"parcel_{number}" for number in sorted(numbers)))


def _has_no_gaps(numbers: Sequence[int]) -> bool:
    return max(numbers) - min(numbers) == len(numbers) - 1


def _place_numbers(numbers: list[int], wanted: list[int]) -> dict[int, int] | None:
    """The parcel of each column that has one. Gaps are parcels that a masker dropped, and strays are none."""
    if 0 in numbers and max(numbers) < len(wanted) == wanted[-1]:
        numbers = [number + 1 for number in numbers]
    # Without gaps, a file of another length may as well be of another atlas.
    if _has_no_gaps(numbers) and len(numbers) != len(wanted):
        return None
    places = {number: place for place, number in enumerate(wanted)}
    return _if_enough([places.get(number) for number in numbers], len(wanted), len(wanted) // 20 + 1)


def _if_enough(parcels: list[int | None], count: int, strays: int) -> dict[int, int] | None:
    placed = {column: parcel for column, parcel in enumerate(parcels) if parcel is not None}
    is_enough = len(set(placed.values())) == len(placed) >= SHARE_PLACED * count
    return placed if is_enough and len(parcels) - len(placed) <= strays else None


@lru_cache(maxsize=16)
def place_parcels(labels: tuple[str, ...], atlas: Atlas) -> Placement | None:
    """Where the labelled columns belong in `atlas`; None if the labels do not say."""
    found = [(column, name) for column, label in enumerate(labels) for name in schaefer_names(label)[:1]]
    if found and atlas.name == SCHAEFER:
        # Larger atlases reuse these names for other parcels, so every cortical name has to match.
        parcels = _match([name for _, name in found])
        if parcels is None or len(set(parcels)) < len(parcels):
            raise InputError(
                f"The file has {len(found)} Schaefer names that are not those of Schaefer-100, each once. "
                "Use Schaefer-100, which XCP-D calls 4S156Parcels.",
                "wrong_atlas",
            )
        return Placement(np.array([column for column, _ in found]), parcels, by_name=True)

    columns = [column for column, label in enumerate(labels) if not BACKGROUND.search(label)]
    numbers = numbers_of([labels[column] for column in columns])
    if numbers:
        wanted = (not has_names(atlas) and numbers_of(atlas.parcels)) or list(range(1, atlas.n_parcels + 1))
        placed = _place_numbers(numbers, wanted)
        # Some atlases have codes of their own, or skip a few numbers, which only the count can show.
        may_skip = atlas.name != SCHAEFER and wanted[-1] < max(numbers) < wanted[-1] / SHARE_PLACED
        if (placed is None or may_skip) and len(set(numbers)) == len(numbers) == atlas.n_parcels:
            placed = dict(enumerate(np.argsort(np.argsort(numbers))))
    elif not has_names(atlas) or labels == atlas.parcels:
        return None
    else:
        places = {key: place for place, key in enumerate(_keys(atlas.parcels))}
        columns = list(range(len(labels)))
        # No strays here: a larger atlas may reuse the names.
        strays = sum(bool(BACKGROUND.search(label)) for label in labels)
        placed = _if_enough([places.get(key) for key in _keys(labels)], atlas.n_parcels, strays)
        if placed is None:
            raise InputError(
                "The parcel names are of another atlas. Use "
                + ("Schaefer-100" if atlas.name == SCHAEFER else "one atlas")
                + f", whose names are like {atlas.parcels[0]}.",
                "wrong_atlas",
                quote=f"These are like {labels[len(labels) // 2][:30]!r}.",
            )
    if placed is None:
        return None
    return Placement(np.array(columns)[list(placed)], np.array(list(placed.values())), by_name=not numbers)


def place_edges(labels: Sequence[str]) -> tuple[np.ndarray, np.ndarray] | None:
    """The two Schaefer-100 parcels of each column, where all are named like `LH_Vis_1-LH_Vis_2`."""
    pairs = [schaefer_names(label) for label in labels]
    if any(len(pair) != 2 for pair in pairs):
        return None
    parcels = _match([name for pair in pairs for name in pair])
    if parcels is None:
        raise InputError("The edges' names are not those of Schaefer-100. Use that atlas.", "wrong_atlas")
    return parcels[0::2], parcels[1::2]
