"""In a worker: a request's body, whether JSON, .npy or files, as its options and one cohort."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from app.abide.requests import BODIES, ClusterRequest, ReadOptions, ReportOptions, SimulatedFiles, Subjects
from app.abide.uploads import parse_form, read_listed, read_upload
from app.http.errors import invalid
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


@dataclass
class Sent:
    """A request as the service took it in. `query` holds the options that it named, of the route's `kind`.

    Only the worker joins its body's `pieces`. It may hold `most` subjects. An upload or a report comes
    with a `folder` for its files.
    """

    kind: type[ReadOptions]
    query: dict[str, Any]
    content_type: str
    pieces: list[bytes]
    most: int
    folder: Path | None

    @property
    def is_form(self) -> bool:
        return self.content_type.lower().startswith("multipart/form-data")


def read_request(sent: Sent, atlas: Atlas) -> tuple[Any, Files, bool]:
    """The options, as the route's JSON body if it has one; the connectomes; and whether they came as .npy."""
    kind, data = BODIES.get(sent.kind), b"".join(sent.pieces)
    sent.pieces.clear()
    if sent.is_form and sent.folder:
        form = parse_form(sent.content_type, data)
        try:
            options = sent.kind.model_validate(sent.query | form.fields)
        except ValidationError as error:
            raise invalid(error.errors(include_input=False)) from None
        if form.exclude and not isinstance(options, ReportOptions):
            raise InputError("Only /abide/report takes `exclude`.")
        if form.exclude and isinstance(options, ReportOptions):
            options._listed = read_listed(form.exclude, sent.folder)
        files = read_upload(form, sent.folder, atlas, options, strict=kind is not None)
        check_count(len(files.cohort), sent.most)
        if kind is None:
            return options, files, False
        body = kind(**vars(options))
        return body, replace(files, cohort=_with_facts(files.cohort, body)), False
    if kind is None:
        if b'"simulated"' not in data[:100]:
            raise InputError("Send multipart/form-data with one or more files in the field `files`.")
        cohort = _simulated(parse_json(data, SimulatedFiles).simulated, atlas)
        return sent.kind(**sent.query), Files(cohort), False
    if is_npy(data):
        body = kind(**sent.query)
        cohort = _from_npy(unpack_npy(data), body, atlas, sent.most)
    else:
        body = parse_json(data, kind)
        for name, value in sent.query.items():
            if getattr(body, name) not in (kind.model_fields[name].default, value):
                raise InputError(f"The query and the body give different values of {name}: give one.")
            setattr(body, name, value)
        cohort = _from_json(body, atlas, sent.most)
        body.vectors = body.matrices = body.timeseries = None  # As Python's numbers, they take much room.
    return body, Files(_with_facts(cohort, body)), is_npy(data)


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
    _check_length(max(map(len, tables)))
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
    if dimensions == 3:
        _check_length(array.shape[1])
    return _standardised(kind, array, body, atlas)


def _standardised(kind: str, subjects: Any, body: Subjects, atlas: Atlas) -> Cohort:
    return standardise(**{kind: subjects}, atlas=atlas, values=body.values, order=body.order)


def _check_length(rows: int) -> None:
    if rows > limits.TIME_POINTS:
        raise LimitError(f"A time series has at most {limits.TIME_POINTS:,} points: send its matrix.")


def _with_facts(cohort: Cohort, body: Subjects) -> Cohort:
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
    return cohort


def _column(values: list[float | bool | str | None]) -> np.ndarray:
    if any(isinstance(value, str) for value in values):
        # Kept as objects and cut short, since an array of text gives every entry the room of the longest.
        return np.array(
            ["" if value is None else str(value)[: limits.NAME_LENGTH] for value in values], object
        )
    return np.array(values, float)
