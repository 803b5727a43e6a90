"""Telling vectors, matrices and time series apart, and putting named parcels in their places."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from cortexserve.atlas import SCHAEFER, Atlas, atlas_for, schaefer100, to_vectors, triangle_side
from cortexserve.connectomes import edges, orders
from cortexserve.connectomes.cohort import Cohort
from cortexserve.connectomes.conventions import standardise
from cortexserve.connectomes.formats import names
from cortexserve.connectomes.formats.columns import columns_for, interpret, role_of
from cortexserve.connectomes.formats.content import Content
from cortexserve.connectomes.formats.limits import MOST_PARCELS, MOST_SUBJECTS
from cortexserve.connectomes.phenotype import with_facts
from cortexserve.errors import InputError, LimitError

FEWEST_PARCELS = 4
LONGEST_SCAN = 4000  # In time points. Only used to tell a column of edges from a time series.


def to_cohort(
    content: Content, name: str, atlas: Atlas | None, values: str | None, order: str, named: Mapping[str, str]
) -> tuple[Cohort, dict[str, str]]:
    """The subjects in one file, and the columns that gave their facts. `name` is the id of a lone subject.

    Without `atlas`, the labels or the size decide. `named` has the columns that the user named, by role.
    """
    content = _stacked(content, atlas)
    if content.lists_subjects and content.kind == "timeseries":
        raise InputError("Its rows are subjects, but their values are no connectomes.", "wrong_shape")
    if len(content.array) > MOST_SUBJECTS:
        raise LimitError(f"The file has over {MOST_SUBJECTS:,} subjects. Split it into smaller files.")
    if atlas is None:
        atlas = _atlas_of(content)
    elif not names.has_names(atlas) and content.columns and len(content.columns) == atlas.n_parcels:
        own = names.atlas_of(tuple(content.columns))  # So that files in different orders are noticed.
        atlas = own if names.has_names(own) and own.n_parcels == atlas.n_parcels else atlas
    elif (
        content.atlas
        and names.has_names(content.atlas)
        and names.has_names(atlas)
        and content.atlas.parcels != atlas.parcels
    ):
        raise InputError("Its parcels, or their order, are of another atlas. Use one.", "wrong_atlas")
    array, note = content.array, ""
    if content.columns and len(content.columns) != array.shape[-1]:
        raise InputError("There must be one name for each column.", "wrong_shape")
    if content.kind == "vectors":
        if content.columns and atlas.name == SCHAEFER and (pairs := names.place_edges(content.columns)):
            array, order, note = _by_edge_names(array, *pairs), "upper", "; placed by edge names"
        elif (numbers := names.numbers_of(content.columns or [])) and numbers != sorted(numbers):
            array = array[:, np.argsort(numbers, kind="stable")]
    elif content.columns and (placement := names.place_parcels(tuple(content.columns), atlas)):
        array = _by_parcel_names(content, placement, atlas)
        if placement.by_name:
            order, note = "upper", "; placed by parcel names"
        if extra := len(content.columns) - len(placement.columns):
            note = f"{note or '; placed by parcel numbers'}, leaving out {extra} other regions"

    count = len(array)
    facts = _facts_for(content.facts, count)
    key = next(iter(columns_for("id", facts, named)), "")
    used = {"id": key} if key and (role_of(key) or "id" in named) else {}
    ids = facts.pop(used["id"]) if used else content.ids
    ids = ids or ([name] if count == 1 else [f"{name}#{number}" for number in range(1, count + 1)])
    subjects: dict = {str(content.kind): array}
    try:
        cohort = standardise(
            **subjects, atlas=atlas, ids=ids, values=values, order=order, hint=content.values
        )
    except InputError as error:
        raise (error if count > 1 else error.at()) from None  # A lone subject needs no number.
    cohort.read_as = [text + note for text in cohort.read_as]
    if not facts:
        return cohort, used
    known, columns = interpret(facts, ids, named)
    return with_facts(cohort, known, np.arange(count)), used | columns


def _facts_for(lists: dict[str, list[str]], count: int) -> dict[str, list[str]]:
    """The lists that have a value for each subject. One site may stand for all."""
    facts = {
        key: cells * count if role_of(key) == "site" and len(cells) == 1 else cells
        for key, cells in lists.items()
    }
    for key, cells in facts.items():
        if count > 1 and len(cells) != count and role_of(key) in ("id", "diagnosis", "site"):
            raise InputError(f"There are {count} subjects, but {key} has {len(cells)} values.", "wrong_shape")
    return {key: cells for key, cells in facts.items() if len(cells) == count}


def _stacked(content: Content, atlas: Atlas | None) -> Content:
    """`content` with its kind set, and subjects along its first axis."""
    array, kind = content.array, content.kind
    if array.ndim > 2 or kind == "matrices":
        array = array.squeeze()
    if array.ndim == 3:
        return _stack_of(dataclasses.replace(content, array=array))
    if array.ndim not in (1, 2) or not array.size:
        raise InputError("The array must have one to three dimensions, and not be empty.", "wrong_shape")
    content = dataclasses.replace(content, array=np.atleast_2d(array))
    height, width = content.array.shape
    known = atlas or schaefer100()
    widths = (known.n_edges, known.n_edges + known.n_parcels, known.n_parcels**2)
    if kind in (None, "vectors") and width not in widths:
        in_columns = height in widths and (width != known.n_parcels or height > LONGEST_SCAN)
        if in_columns or (width == 1 and height > 1):
            content = _transposed(content)
            height, width = width, height
    if kind is None and width > 1 and (content.columns or height != width):
        square = _with_blank_rows(content)
        if square is not None:
            return dataclasses.replace(content, array=square[None], kind="matrices", rows=None)
    kind = kind or _kind_of(content, atlas, widths)
    if kind == "vectors":
        ids = content.rows if content.rows and not _counts_rows(content.rows) else None
        if width == known.n_parcels**2:
            stack = content.array.reshape(height, known.n_parcels, -1)
            return dataclasses.replace(
                content, array=stack, kind="matrices", columns=None, rows=None, ids=ids
            )
        return dataclasses.replace(content, kind=kind, ids=content.ids or ids)
    if kind == "timeseries" and _has_parcels_in_rows(content, known):
        content = _transposed(content)
    if kind == "matrices" and content.rows and not content.columns:
        content.columns = content.rows
    return dataclasses.replace(content, array=content.array[None], kind=kind)


def _counts_rows(labels: list[str]) -> bool:
    """pandas's row numbers are no ids: joined to a table, they would be off by one."""
    return labels == [str(number) for number in range(len(labels))]


def _transposed(content: Content) -> Content:
    return dataclasses.replace(content, array=content.array.T, columns=content.rows, rows=content.columns)


def _stack_of(content: Content) -> Content:
    array = content.array
    first, middle, last = array.shape
    if content.kind != "timeseries":
        if middle == last and edges.symmetric_edges(array[0]) is not None:
            return dataclasses.replace(content, kind="matrices")
        if first == middle and (middle != last or edges.symmetric_edges(array[..., 0]) is not None):
            return dataclasses.replace(content, array=np.moveaxis(array, -1, 0), kind="matrices")  # MATLAB
    is_series = middle != last or (last == 100 and _fits_schaefer(array[0]))
    return dataclasses.replace(content, kind=content.kind or ("timeseries" if is_series else "matrices"))


def _with_blank_rows(content: Content) -> np.ndarray | None:
    """A matrix whose missing parcels were written as empty lines, with those lines put back."""
    array = content.array
    filled = ~np.isnan(array).all(axis=0)
    if len(array) != filled.sum() or filled.all() or edges.symmetric_edges(array[:, filled]) is None:
        return None
    square = np.full((len(filled),) * 2, np.nan)
    square[filled] = array
    return square


def _kind_of(content: Content, atlas: Atlas | None, widths: tuple[int, ...]) -> str:
    array = content.array
    height, width = array.shape
    if height == width and (width not in widths or edges.symmetric_edges(array) is not None):
        return "timeseries" if _is_square_series(content) else "matrices"
    if content.columns and len(names.schaefer_names(content.columns[0])) == 2:
        return "vectors"
    if (width in widths and (atlas or width > 100)) or height == 1 or width > MOST_PARCELS:
        is_series = (
            height == (atlas or schaefer100()).n_parcels and width not in widths and not triangle_side(width)
        )
        return "timeseries" if is_series else "vectors"
    if atlas is None and triangle_side(width) and height != 100 and np.nanmax(np.abs(array), initial=0) < 4:
        if height < edges.FEWEST_TIMEPOINTS or width > 1000 or content.facts:
            return "vectors"
        raise InputError(
            f"{height:,} rows of {width:,} values may be vectors or one time series. Save them in an "
            ".npz under the name vectors or timeseries.",
            "ambiguous_array",
        )
    side = min(height, width)
    both_named = names.is_schaefer100(content.rows or []) and names.is_schaefer100(content.columns or [])
    if both_named or (side > 1 and edges.symmetric_edges(array[:side, :side]) is not None):
        raise InputError(
            f"The matrix has {height} rows for its {width} columns. Is it cut short, or more than one?",
            "wrong_shape",
        )
    return "timeseries"


def _is_square_series(content: Content) -> bool:
    """Whether a square array is a time series by chance. Other asymmetric ones are refused as matrices."""
    array = content.array
    if len({value for value in array.diagonal().tolist() if value == value}) <= 3:
        return False
    with np.errstate(all="ignore"):
        if (np.abs(array - array.T) < edges.ROUNDING).mean() > 0.5:
            return False
    named = [names.is_schaefer100(labels or []) for labels in (content.rows, content.columns)]
    if any(named):
        return not all(named)
    return len(array) == 100 and (_fits_schaefer(array) or _fits_schaefer(array.T))


def _has_parcels_in_rows(content: Content, atlas: Atlas) -> bool:
    """Only names or geometry can show it: 100 rows may as well be 100 time points of another atlas."""
    if names.is_schaefer100(content.rows or []):
        return True
    array = content.array
    if atlas.name != SCHAEFER or len(array) != 100 or names.is_schaefer100(content.columns or []):
        return False
    return not (array.shape[1] == 100 and _fits_schaefer(array)) and _fits_schaefer(array.T)


def _fits_schaefer(series: np.ndarray) -> bool:
    try:
        vector = edges.from_timeseries(series)[0]
    except InputError:
        return False
    # Neighbours in time correlate too, which resembles the geometry a little, so a weak fit is not enough.
    scores = orders.fit_scores(vector[None])
    return bool(orders.best_orders(scores)[0] >= 0 and scores.max() >= 2 * orders.WEAKEST_FIT)


def _atlas_of(content: Content) -> Atlas:
    width = content.array.shape[-1]
    if content.atlas:
        return content.atlas
    count: int | None = width
    if content.kind == "vectors":
        count = 100 if width == math.comb(101, 2) else triangle_side(width)
    if count is None or count < FEWEST_PARCELS:
        raise InputError(
            f"Rows of {width:,} values are no connectome. Schaefer-100 has 100 parcels and 4,950 edges.",
            "wrong_shape",
        )
    if count > MOST_PARCELS:
        raise LimitError(f"There are {count:,} parcels, and at most {MOST_PARCELS:,} are read.")
    return (
        names.atlas_of(tuple(content.columns))
        if content.columns and content.kind != "vectors"
        else atlas_for(count)
    )


def _by_edge_names(vectors: np.ndarray, firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    columns = np.full((100, 100), -1)
    columns[seconds, firsts] = columns[firsts, seconds] = np.arange(len(firsts))
    wanted = to_vectors(columns)
    return np.where(wanted >= 0, vectors[:, wanted], np.nan)


def _by_parcel_names(content: Content, placement: names.Placement, atlas: Atlas) -> np.ndarray:
    """The stack with a column, and for matrices a row, for each of the atlas's parcels; NaN if absent."""
    array = content.array
    if content.kind == "timeseries":
        placed = np.full((*array.shape[:2], atlas.n_parcels), np.nan)
        placed[..., placement.parcels] = array[..., placement.columns]
        return placed
    if array.shape[1] != array.shape[2]:
        raise InputError("The matrix must have as many rows as columns.", "wrong_shape")
    rows = placement
    if (
        content.rows
        and placement.by_name
        and not names.numbers_of(content.rows)
        and (atlas.name != SCHAEFER or names.is_schaefer100(content.rows))
    ):
        rows = names.place_parcels(tuple(content.rows), atlas) or placement
        if odd := set(rows.parcels) ^ set(placement.parcels):
            quote = f"Only one side has {atlas.parcels[min(odd)]}."
            raise InputError(
                "The rows and the columns do not name the same parcels.", "wrong_shape", quote=quote
            )
    placed = np.full((len(array), atlas.n_parcels, atlas.n_parcels), np.nan)
    for target, matrix in zip(placed, map(edges.with_both_triangles, array), strict=True):
        target[rows.parcels[:, None], placement.parcels] = matrix[rows.columns[:, None], placement.columns]
    return placed
