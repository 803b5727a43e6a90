"""What the names over a table's columns say about which parcel is where."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from cortexserve.atlas import SCHAEFER, Atlas, schaefer_table
from cortexserve.errors import InputError

NETWORKS = "vis|sommot|dorsattn|salventattn|limbic|cont|default|temppar"
SCHAEFER_NAME = re.compile(rf"[lr]h_(?:{NETWORKS})[a-z]*(?:_[a-z][a-z0-9]*)?_\d+")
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
    return [{row[naming].lower(): place for place, row in enumerate(schaefer_table())} for naming in namings]


def schaefer_names(label: str) -> list[str]:
    """The Schaefer names in a label, without what tools put around them, such as `atlas.7Networks_`."""
    return SCHAEFER_NAME.findall(label.lower().replace(" ", "_").replace(".", "_"))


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
    if numbers is None and atlas.name == SCHAEFER:
        raise InputError(
            "The parcel names are of another atlas. Use Schaefer-100, whose names are like LH_Vis_1.",
            "wrong_atlas",
            quote=f"These are like {labels[len(labels) // 2][:30]!r}.",
        )
    if not numbers or len(set(numbers)) < len(numbers):
        return None
    if len(numbers) == atlas.n_parcels:
        return Placement(np.array(columns), np.argsort(np.argsort(numbers)), by_name=False)
    # Gaps in the numbers show which parcels a masker dropped. Without gaps it may as well be another atlas.
    if min(numbers) >= 1 and len(numbers) < max(numbers) <= atlas.n_parcels:
        return Placement(np.array(columns), np.array(numbers) - 1, by_name=False)
    return None


def place_edges(labels: Sequence[str]) -> tuple[np.ndarray, np.ndarray] | None:
    """The two Schaefer-100 parcels of each column, where all are named like `LH_Vis_1-LH_Vis_2`."""
    pairs = [schaefer_names(label) for label in labels]
    if any(len(pair) != 2 for pair in pairs):
        return None
    parcels = _match([name for pair in pairs for name in pair])
    if parcels is None:
        raise InputError("The edges' names are not those of Schaefer-100. Use that atlas.", "wrong_atlas")
    return parcels[0::2], parcels[1::2]
