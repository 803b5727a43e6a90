"""In a worker: a request's body, whether JSON, .npy or files, as its options and one cohort."""

from dataclasses import replace
from typing import Any

import numpy as np

from app.abide.requests import BODIES, ClusterRequest, Sent, SimulatedFiles, Subjects
from app.abide.uploads import SEND_FILES, read_form
from app.http.requests import as_table, parse_json
from cortexserve.atlas import Atlas
from cortexserve.cohort import Cohort, Files
from cortexserve.connectomes.conventions import standardise
from cortexserve.errors import InputError, LimitError
from cortexserve.simulate.cohorts import simulate_cohort
from cortexserve.wire import limits
from cortexserve.wire.frames import is_npy, unpack_npy

KINDS = ("vectors", "matrices", "timeseries")
LARGEST_VALUE = 1e6


def read_request(sent: Sent, atlas: Atlas) -> tuple[Any, Files, bool]:
    """The options, as the route's JSON body if it has one; the connectomes; and whether to answer in .npy."""
    kind, data = BODIES.get(sent.kind), b"".join(sent.pieces)
    sent.pieces.clear()
    if sent.is_form:
        options, files = read_form(sent, data, atlas, strict=kind is not None)
        check_count(len(files.cohort), sent.most)
        options = kind(**vars(options)) if kind else options
    elif kind is None:
        if b'"simulated"' not in data[:100]:
            raise InputError(SEND_FILES)
        options = sent.kind(**sent.query)
        files = Files(_simulated(parse_json(data, SimulatedFiles).simulated, atlas))
    elif is_npy(data):
        options = kind(**sent.query)
        files = Files(_from_npy(unpack_npy(data), options, atlas, sent.most))
    else:
        options = parse_json(data, kind)
        for name, value in sent.query.items():
            if getattr(options, name) not in (kind.model_fields[name].default, value):
                raise InputError(f"The query and the body give different values of {name}: give one.")
            setattr(options, name, value)
        files = Files(_from_json(options, atlas, sent.most))
        options.vectors = options.matrices = options.timeseries = None  # Python's numbers take much room.
    if isinstance(options, Subjects):
        _add_facts(files.cohort, options)
    return options, files, sent.npy_if[is_npy(data)]


def check_count(subjects: int, most: int) -> None:
    if subjects > most:
        raise LimitError(
            f"This request may hold at most {most:,} subjects. Split it, or use `cortexserve cohort`."
        )


def _from_json(body: Subjects, atlas: Atlas, most: int) -> Cohort:
    given = {kind: subjects for kind in KINDS if (subjects := getattr(body, kind))}
    if body.simulated:
        if given or getattr(body, "embeddings", None):
            raise InputError("Give connectomes or simulated, not both.")
        return _simulated(body.simulated, atlas)
    if isinstance(body, ClusterRequest) and body.embeddings is not None:
        if given:
            raise InputError("Give connectomes or embeddings, not both.")
        return _from_embeddings(body.embeddings, most)
    if len(given) != 1:
        raise InputError("Give exactly one of vectors, matrices and timeseries, with a subject in it.")
    ((kind, subjects),) = given.items()
    if kind == "vectors" and not isinstance(subjects[0], list):
        subjects = [subjects]
    check_count(len(subjects), most)
    if kind == "vectors":
        return _standardised(kind, as_table(subjects, kind, nullable=True), body, atlas)
    tables = [as_table(rows, f"subject {number}", nullable=True) for number, rows in enumerate(subjects, 1)]
    return _standardised(kind, tables, body, atlas)


def _simulated(subjects: int, atlas: Atlas) -> Cohort:
    cohort = simulate_cohort(subjects, sites=1, parcels=atlas.n_parcels)
    return replace(cohort, ids=[f"simulated-{number + 1}" for number in range(subjects)])


def _from_embeddings(rows: list[Any], most: int) -> Cohort:
    """A cohort whose vectors are the embeddings."""
    check_count(len(rows), most)
    table = as_table(rows, "embeddings", nullable=True)
    if not (2 <= table.shape[1] <= limits.EMBEDDING_WIDTH and (np.abs(table) <= LARGEST_VALUE).all()):
        raise InputError(
            f"Each embedding is 2 to {limits.EMBEDDING_WIDTH:,} numbers within ±{LARGEST_VALUE:,.0f}."
        )
    return Cohort([str(row + 1) for row in range(len(table))], table)


def _from_npy(array: np.ndarray, body: Subjects, atlas: Atlas, most: int) -> Cohort:
    kind: str | None = body.kind
    if kind is None:
        is_table = array.ndim > 2 or (array.ndim == 2 and array.shape[1] == atlas.n_parcels)
        kind = KINDS[0 if not is_table else 1 if array.shape[-2] == array.shape[-1] else 2]
    dimensions = 2 if kind == "vectors" else 3
    if array.ndim not in (dimensions - 1, dimensions) or not array.size:
        raise InputError(
            "A .npy body is subjects × edges, subjects × parcels × parcels, or subjects × time × parcels.",
            "wrong_shape",
        )
    array = array if array.ndim == dimensions else array[None]
    check_count(len(array), most)
    return _standardised(kind, array, body, atlas)


def _standardised(kind: str, subjects: Any, body: Subjects, atlas: Atlas) -> Cohort:
    if kind != "vectors" and max(map(len, subjects)) > limits.TIME_POINTS:
        raise LimitError(f"A time series has at most {limits.TIME_POINTS:,} points: send its matrix.")
    return standardise(**{kind: subjects}, atlas=atlas, values=body.values, order=body.order)


def _add_facts(cohort: Cohort, body: Subjects) -> None:
    """Add what the request says about its subjects."""
    count, phenotype = len(cohort), body.phenotype or {}
    if body.site is not None and body.sites is not None and set(map(str, body.sites)) != {body.site}:
        raise InputError("site and sites disagree: give one.")
    lists = {name: getattr(body, name) for name in ("ids", "mean_fd", "labels", "read_as", "flags")}
    lists["sites"] = body.sites if body.site is None else [body.site] * count
    lengths = body.n_timepoints
    lists["n_timepoints"] = [lengths] * count if isinstance(lengths, int | float) else lengths
    for name, column in [*lists.items(), *(("a phenotype column", column) for column in phenotype.values())]:
        if column is not None and len(column) != count:
            raise InputError(f"There are {count:,} subjects, but {name} has {len(column):,} entries.")

    cohort.ids = [str(name) for name in lists["ids"] or cohort.ids]
    cohort.sites = [None if site in (None, "") else str(site) for site in lists["sites"] or cohort.sites]
    for name in ("n_timepoints", "mean_fd", "labels"):
        if lists[name]:
            given = np.array(lists[name], float)
            setattr(cohort, name, np.where(np.isnan(given), getattr(cohort, name), given))
    cohort.phenotype |= {name: _column(column) for name, column in phenotype.items()}
    for row, earlier in enumerate(body.read_as or []):
        cohort.read_as[row] = f"{earlier}; then sent as a {cohort.read_as[row]}"
    for row, flags in enumerate(body.flags or []):
        # The reader blanks a flat parcel, which would now pass for a missing one.
        found = [flag for flag in cohort.flags[row] if flag != "missing_parcel" or "flat_parcel" not in flags]
        cohort.flags[row] = list(dict.fromkeys([*flags, *found]))


def _column(values: list[float | bool | str | None]) -> np.ndarray:
    if any(isinstance(value, str) for value in values):
        # Kept as objects and cut short, since an array of text gives every entry the room of the longest.
        return np.array(
            ["" if value is None else str(value)[: limits.NAME_LENGTH] for value in values], object
        )
    return np.array(values, float)
