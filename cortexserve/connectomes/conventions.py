"""Arrays in any convention to the cohort's: Fisher z, upper triangle, 7-network order.

Each subject is judged on its own, so its result never depends on who else is sent.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from cortexserve.atlas import SCHAEFER, Atlas, atlas_for, to_matrices, to_vectors
from cortexserve.connectomes import edges, orders
from cortexserve.connectomes.cohort import Cohort
from cortexserve.connectomes.values import value_flag
from cortexserve.errors import InputError

VALUES = ("z", "r")
ORDERS = ("auto", *orders.ORDERS)
MOST_MISSING = 0.2
BLOCK = 64  # Subjects at a time: the temporary arrays stay in the cache, however large the cohort.


def standardise(
    *,
    vectors: Any = None,
    matrices: Any = None,
    timeseries: Any = None,
    atlas: Atlas,
    ids: Sequence[str] | None = None,
    values: str | None = None,
    order: str = "auto",
    sites: Sequence[str | None] | None = None,
    n_timepoints: Any = None,
    mean_fd: Any = None,
    hint: str | None = None,
) -> Cohort:
    """A cohort from one of `vectors`, `matrices` or `timeseries` (time × parcels), each a list of subjects.

    None or NaN is a missing value. `values` is "r" or "z"; without it a vector is z and a matrix is judged by
    its diagonal. `order` is one of `ORDERS`: the triangle that a vector walks ("lower" is nilearn's), and
    "-17" for 17-network order. The flags raised here are `unknown_order`, `missing_parcel`, `flat_parcel`,
    `missing_edges` and the `VALUE_FLAGS`; `read_as` says what was done and names the parcels. `hint` is the
    `values` that a file's name suggests, which counts only where nothing else shows them.
    """
    check_options(values, order, atlas)
    given = [subjects for subjects in (vectors, matrices, timeseries) if subjects is not None]
    if len(given) != 1 or not len(given[0]):
        raise InputError("Give exactly one of vectors, matrices and timeseries, with at least one subject.")
    count = len(given[0])
    for name, column in {
        "ids": ids,
        "sites": sites,
        "n_timepoints": n_timepoints,
        "mean_fd": mean_fd,
    }.items():
        if column is not None and len(column) != count:
            raise InputError(
                f"There are {count} subjects but {len(column)} {name}. Give one for each subject."
            )
    cohort = Cohort(
        [str(name) for name in (range(1, count + 1) if ids is None else ids)],
        np.empty((0, atlas.n_edges), np.float32),
        named_atlas=atlas if atlas.name != SCHAEFER and atlas != atlas_for(atlas.n_parcels) else None,
        sites=[] if sites is None else list(sites),
        n_timepoints=np.array([] if n_timepoints is None else n_timepoints, float),
        mean_fd=np.array([] if mean_fd is None else mean_fd, float),
    )
    if vectors is None:
        order = order.replace("lower", "upper")  # Only a vector walks a triangle.

    blocks = []
    for start in range(0, count, BLOCK):
        rows = range(start, min(start + BLOCK, count))
        block = np.empty((len(rows), atlas.n_edges), np.float32)
        walks = [order] * len(rows)
        for place, row in enumerate(rows):
            with _naming_subject(row, ids):
                array = _as_numbers(given[0][row])
                if vectors is not None:
                    block[place], cohort.read_as[row], walks[place] = _from_vector(
                        array, atlas, values, order, hint
                    )
                elif matrices is not None:
                    _check_shape(
                        array, (atlas.n_parcels,) * 2, f"{atlas.n_parcels} × {atlas.n_parcels}", atlas
                    )
                    block[place], cohort.read_as[row] = edges.from_matrix(array, values, hint)
                else:
                    block[place] = _from_timeseries(array, atlas, cohort, row)
        _put_in_order(block, rows, walks, cohort, atlas, vectors is not None)
        for place in np.flatnonzero(~(np.abs(block) > 0).all(axis=1)).tolist():
            with _naming_subject(rows[place], ids):
                _mark_gaps(block[place], atlas, cohort, rows[place])
        for vector, row in zip(block, rows, strict=True):
            if flag := value_flag(vector):
                cohort.flags[row].append(flag)
        blocks.append(block)
    cohort.vectors = np.concatenate(blocks) if len(blocks) > 1 else blocks[0]
    return cohort


def check_options(values: str | None, order: str, atlas: Atlas | None) -> None:
    if values not in (None, *VALUES):
        raise InputError("values must be z or r.")
    if order not in ORDERS:
        raise InputError(f"order must be one of {', '.join(ORDERS)}.")
    if order.endswith("17") and atlas and atlas.name != SCHAEFER:
        raise InputError(
            "Only Schaefer-100 has a 17-network order here. Use", option="order", value=["upper", "lower"]
        )


@contextmanager
def _naming_subject(row: int, ids: Sequence[str] | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.fields["subject"] = row + 1
        if ids is not None and len(ids) > 1:
            error.quote = f"Its id is {str(ids[row])[:60]}."
        raise error.within(f"Subject {row + 1}") from None


def _as_numbers(subject: Any) -> np.ndarray:
    if isinstance(subject, np.ndarray) and subject.dtype in (np.float32, np.float64):
        return subject
    try:
        return np.asarray(subject, float)
    except (TypeError, ValueError, OverflowError):
        raise InputError("Its values must be numbers, in rows of one length.", "wrong_shape") from None


def _check_shape(array: np.ndarray, shape: tuple[int, ...], wanted: str, atlas: Atlas) -> None:
    if array.shape != shape:
        found = " × ".join(f"{length:,}" for length in array.shape) or "1"
        raise InputError(
            f"It has {found} values, but the atlas {atlas.name} needs {wanted}. Use that atlas, and keep a "
            "missing parcel in its place as null or NaN.",
            "wrong_shape",
        )


def _from_vector(
    vector: np.ndarray, atlas: Atlas, values: str | None, order: str, hint: str | None
) -> tuple[np.ndarray, str, str]:
    """A vector's edges, how its values were read, and its order as far as a diagonal shows it."""
    kind, reason = "vector", "as told"
    if vector.shape == (atlas.n_edges + atlas.n_parcels,):
        kind = "vector with its diagonal,"
        lower, upper = (np.equal(*indices(atlas.n_parcels)) for indices in (np.tril_indices, np.triu_indices))
        is_upper = order.startswith("upper") or (order == "auto" and _is_constant(vector[upper]))
        on_diagonal = upper if is_upper else lower
        # nilearn divides the diagonal by √2.
        unit = any((np.abs(vector[on_diagonal] - one) < 0.01).mean() > 0.5 for one in (1, 0.5**0.5))
        if values is None and unit:
            values, reason = "r", "its diagonal is 1"
        if order == "auto" and atlas.name != SCHAEFER:
            order = "upper" if is_upper else "lower"
        vector = vector[~on_diagonal]
    _check_shape(vector, (atlas.n_edges,), f"{atlas.n_edges:,} edges", atlas)
    if values is None and hint and not edges.is_beyond_one(vector):
        values, reason = hint, edges.BY_NAME
    z = edges.fisher_z(vector, values or "z")
    if values is None:
        reason = (
            "assumed"
            if (np.abs(z) > 1).any()
            else "assumed; no edge is beyond ±1, so set values=r if it is r"
        )
    return z, f"{kind} of {edges.describe_values(values or 'z')} ({reason})", order


def _is_constant(diagonal: np.ndarray) -> bool:
    finite = diagonal[np.isfinite(diagonal)]
    return (
        2 * len(finite) < len(diagonal) or np.isclose(finite, np.sort(finite)[len(finite) // 2]).mean() > 0.8
    )


def _from_timeseries(series: np.ndarray, atlas: Atlas, cohort: Cohort, row: int) -> np.ndarray:
    shape = (*series.shape[:1], atlas.n_parcels)
    _check_shape(series, shape, f"time points × {atlas.n_parcels} parcels", atlas)
    z, length, any_flat = edges.from_timeseries(series)
    cohort.read_as[row] = f"time series of {length} points, as the Fisher z of Pearson's r"
    if np.isnan(cohort.n_timepoints[row]):
        cohort.n_timepoints[row] = length
    if any_flat:
        cohort.flags[row].append("flat_parcel")
    return z


def _put_in_order(
    block: np.ndarray, rows: range, walks: list[str], cohort: Cohort, atlas: Atlas, is_vector: bool
) -> None:
    """Reorder each subject of `block` in place, and say so in the cohort's `read_as` and `flags`."""
    scores = orders.fit_scores(block) if atlas.name == SCHAEFER else None
    found = np.zeros(len(block), int) if scores is None else orders.best_orders(scores)
    for place, (row, walk) in enumerate(zip(rows, walks, strict=True)):
        order = int(found[place]) if walk == "auto" else orders.ORDERS.index(walk)
        if order == orders.AMBIGUOUS:
            raise InputError(
                "Its edges fit more than one order. Say which it is with",
                "ambiguous_order",
                option="order",
                value=list(orders.ORDERS),
                subject=row + 1,
            ).at(f"Subject {row + 1}")
        if order > 0:
            block[place] = block[place, orders.to_standard(atlas.n_parcels, order)]
        parts = ["lower triangle (nilearn)"] if order % 2 else ["upper triangle"] * is_vector
        if scores is None:
            parts.append("order not checked, as the atlas has no known geometry")
        elif order == orders.UNKNOWN:
            parts = ["fits no known order, so left as it came"]
            cohort.flags[row].append("unknown_order")
        else:
            parts.append("17-network order" if order >= 2 else "7-network order")
            if walk != "auto" and not orders.supports(scores[place], order):
                parts.append("which its edges do not fit")
                cohort.flags[row].append("unknown_order")
        cohort.read_as[row] += "; " + ", ".join(parts + ["reordered"] * (order > 0))


def _mark_gaps(vector: np.ndarray, atlas: Atlas, cohort: Cohort, row: int) -> None:
    """Flag and name missing parcels. A parcel of zeros is one too, and becomes NaN in place."""
    unknown = np.isnan(vector)
    missing = _whole_parcels(unknown)
    flat = _whole_parcels(unknown | (vector == 0)) & ~missing
    if unknown.mean() > MOST_MISSING:
        raise InputError(
            f"{unknown.mean():.1%} of its edges are missing ({missing.sum()} whole parcels), and at most "
            f"{MOST_MISSING:.0%} can be filled in. Leave this subject out.",
            "too_many_missing",
        )
    flags, notes = cohort.flags[row], [cohort.read_as[row]]
    if missing.any():
        flags.append("missing_parcel")
        notes.append(f"missing parcels: {_names(atlas, missing)}")
    if scattered := (unknown & ~to_vectors(missing[:, None] | missing)).sum():
        flags.append("missing_edges")
        notes.append(f"missing edges: {scattered}")
    if flat.any():
        if "flat_parcel" not in flags:
            flags.append("flat_parcel")
        blanked = unknown | to_vectors(flat[:, None] | flat)
        # No model fills in more than the limit. But such a scan is what QC is for, so it is kept.
        fillable = blanked.mean() <= MOST_MISSING
        if fillable:
            vector[blanked] = np.nan
        outcome = "taken as missing" if fillable else "too many to fill in"
        notes.append(f"parcels of zeros, {outcome}: {_names(atlas, flat)}")
    cohort.read_as[row] = "; ".join(notes)


def _whole_parcels(marked: np.ndarray) -> np.ndarray:
    """Which parcels have all their edges marked."""
    return np.asarray(to_matrices(marked, True).all(axis=1))


def _names(atlas: Atlas, chosen: np.ndarray) -> str:
    return ", ".join(atlas.parcels[index] for index in np.flatnonzero(chosen))
