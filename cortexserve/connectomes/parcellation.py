"""Which atlas a study's files are in, and what its `dseg` table and image add to it."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from cortexserve.atlas import SCHAEFER, Atlas, atlas_for
from cortexserve.connectomes.cohort import Cohort
from cortexserve.connectomes.discovery.filenames import IMAGES, Name, parse
from cortexserve.connectomes.formats import images, names
from cortexserve.connectomes.formats.cells import read_rows
from cortexserve.connectomes.formats.limits import MOST_BYTES
from cortexserve.errors import InputError


def usual_atlas(parts: Sequence[Cohort]) -> Atlas:
    """The one that most scans have. Files without names share those of the others of their size."""
    votes: Counter[Atlas] = Counter()
    for part in parts:
        votes[part.atlas] += len(part)
    sizes = Counter(atlas.n_parcels for atlas in votes.elements())
    size = max(sizes, key=lambda size: (sizes[size], size == 100, size))
    return max(
        (atlas for atlas in votes if atlas.n_parcels == size),
        key=lambda atlas: (names.has_names(atlas), votes[atlas], atlas == atlas_for(size), atlas.parcels),
    )


def described(
    atlas: Atlas, label: str | None, lookups: Sequence[Name], image: Path | None
) -> tuple[Atlas, list[Path]]:
    """`atlas` with the names, networks and centroids of the first table and image that fit, and those files.

    `label` is the atlas entity of the scans' names, and `image` the atlas image that the user gave.
    """
    if atlas.name == SCHAEFER:
        return atlas, []
    own = [parse(image)] if image else []
    if image:
        beside = [image.with_name(f"{own[0].stem}.tsv"), *sorted(image.parent.glob("*dseg.tsv"))]
        own += [parse(path) for path in beside if path.is_file()]
        label = label or own[0].entities.get("atlas")
    fitting = [name for name in (*own, *lookups) if not label or name.entities.get("atlas", label) == label]
    used, places = [], np.arange(atlas.n_parcels)
    for name in fitting:
        with suppress(InputError):  # A file that does not fit is one of another atlas.
            if name.extension == ".tsv" and (listed := _with_table(atlas, name.path)):
                (atlas, places), used = listed, [name.path]
                break
    for name in fitting:
        with suppress(InputError):
            if name.extension in IMAGES and len(centroids := _centroids(name.path)) == atlas.n_parcels:
                return replace(atlas, centroids=centroids[places]), [*used, name.path]
    return atlas, used


def _with_table(atlas: Atlas, path: Path) -> tuple[Atlas, np.ndarray] | None:
    """`atlas` as the table describes it, and where each parcel stands there by its number."""
    header, *rows = [cells for _, cells in read_rows(path, MOST_BYTES)] or [[]]
    table = [dict(zip((name.strip().lower() for name in header), row, strict=False)) for row in rows]
    table = [row for row in table if row.get("index", "").isdecimal() and int(row["index"])]
    table.sort(key=lambda row: int(row["index"]))
    labels = [row.get("name") or row.get("label") or "" for row in table]
    parcels = atlas.parcels if names.has_names(atlas) else labels
    if len(labels) != atlas.n_parcels or len(set(labels) & set(parcels) - {""}) != atlas.n_parcels:
        return None
    places = np.array([labels.index(parcel) for parcel in parcels])
    named = names.atlas_named(parcels)
    networks = [table[place].get("network_label") or table[place].get("network") or "n/a" for place in places]
    if set(networks) != {"n/a"}:
        named = replace(named, networks=tuple("other" if one == "n/a" else one for one in networks))
    return named, places


def _centroids(path: Path) -> np.ndarray:
    image = images.load_parcel_image(path, MOST_BYTES)
    sums = [np.bincount(image.parcels, axis) for axis in image.positions.T]
    return np.column_stack(sums) / np.bincount(image.parcels)[:, None]
