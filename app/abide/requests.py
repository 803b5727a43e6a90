"""The input of every `/abide` route that scores: JSON, .npy or uploaded files, as one cohort."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct
from starlette.requests import Request

from app.abide.serving import connectomes_of
from app.abide.uploads import is_upload, read_upload, uploaded
from app.http.bodies import read_body, read_json, read_rows
from app.report.inputs import Inputs, ReaderOptions
from cortexserve.atlas import Atlas
from cortexserve.cohort import Cohort
from cortexserve.connectomes.conventions import standardise
from cortexserve.errors import InputError, LimitError
from cortexserve.wire import limits
from cortexserve.wire.frames import is_npy, unpack_npy

KINDS = ("vectors", "matrices", "timeseries")
# More than any number takes in JSON, however it is indented.
BYTES_PER_VALUE = 128

ROW = {"type": "array", "items": {"type": ["number", "null"]}}
Rows = Annotated[list[Raw], Meta(extra_json_schema={"items": ROW})]
Tables = Annotated[list[Raw], Meta(extra_json_schema={"items": {"type": "array", "items": ROW}})]
Id = Annotated[str, Meta(max_length=limits.ID_LENGTH)]
Length = Annotated[float, Meta(ge=0, le=1e9)]
ReaderFlag = Literal["unknown_order", "missing_parcel", "flat_parcel", "missing_edges"]


class Options(Struct, forbid_unknown_fields=True, kw_only=True):
    values: Literal["z", "r"] | None = None
    order: Literal["auto", "upper", "lower", "upper-17", "lower-17"] = "auto"
    tr: Annotated[float, Meta(description="For images: seconds between volumes")] | None = None
    confounds: Annotated[bool, Meta(description="For images: regress the confounds sent with them")] = True


class Subjects(Options, kw_only=True):
    """One of `vectors`, `matrices` and `timeseries` (time × parcels), each a list of subjects; null is
    missing. Other lists have one entry for each subject, and `site` names the site of all. From `read_as`
    on, the fields let the answer of /abide/read be sent as it is."""

    vectors: Rows | None = None
    matrices: Tables | None = None
    timeseries: Tables | None = None
    kind: Annotated[Literal["vectors", "matrices", "timeseries"], Meta(description="Of a .npy")] | None = None
    ids: list[Id | int] | None = None
    site: Id | None = None
    sites: list[Id | int | None] | None = None
    n_timepoints: list[Length | None] | Length | None = None
    mean_fd: list[Length | None] | None = None
    labels: Annotated[list[Literal[0, 1] | None], Meta(description="1 is ASD")] | None = None
    phenotype: dict[Id, list[float | bool | str | None]] | None = None
    read_as: list[str] | None = None
    flags: list[list[ReaderFlag]] | None = None
    unreadable: list[dict[str, str]] | None = None
    rows_without_subject: list[str] | None = None
    subjects_without_row: list[str] | None = None

    def read(self, atlas: Atlas, most: int) -> Cohort:
        """The connectomes of a JSON body."""
        given = {kind: raw for kind in KINDS if (raw := getattr(self, kind))}
        if len(given) != 1:
            raise InputError("Give exactly one of vectors, matrices and timeseries, with a subject in it.")
        ((kind, raw),) = given.items()
        if kind == "vectors":
            width = atlas.n_edges + atlas.n_parcels
            if len(raw) <= width and memoryview(raw[0])[:1] != b"[":
                raw = [Raw(b"[%s]" % b",".join(raw))]
            check_count(len(raw), most)
            return self.standardised(kind, read_table(raw, kind, width), atlas)
        check_count(len(raw), most)
        tables = [_subject_table(table, number, atlas) for number, table in enumerate(raw, 1)]
        return self.standardised(kind, tables, atlas)

    def standardised(self, kind: str, subjects: Any, atlas: Atlas) -> Cohort:
        return standardise(**{kind: subjects}, atlas=atlas, values=self.values, order=self.order)


Body = TypeVar("Body", bound=Subjects)
Chosen = TypeVar("Chosen", bound=Options)

# What only a JSON body can hold. Any other field may stand in the query or the form too.
JSON_ONLY = {*Subjects.__struct_fields__, "embeddings"} - {
    *Options.__struct_fields__,
    *("kind", "site", "n_timepoints"),
}


async def read_subjects(request: Request, kind: type[Body], most: int = 0) -> tuple[Body, Cohort]:
    """A request's options, and its connectomes in the cohort's convention. `most` lowers their limit."""
    serving, most = connectomes_of(request), most or limits.SUBJECTS
    if is_upload(request):
        body, inputs = await read_files(request, kind, most, strict=True)
        return body, _with_facts(inputs.cohort, body)
    data, query = await read_body(request), dict(request.query_params)
    request.state.sent_npy = is_npy(data)
    body, cohort = await serving.arrays.run(_read, data, query, kind, serving.model.atlas, most)
    serving.admit(request, cohort)
    return body, cohort


async def read_files(request: Request, kind: type[Chosen], most: int, strict: bool) -> tuple[Chosen, Inputs]:
    serving = connectomes_of(request)
    async with uploaded(request) as upload:
        chosen = _read_options({**request.query_params, **upload.fields}, kind)
        options = ReaderOptions(chosen.values, chosen.order, chosen.tr, chosen.confounds)
        inputs = await serving.analyses.run(read_upload, upload, serving.model.atlas, options, strict)
    check_count(len(inputs.cohort), most)
    serving.admit(request, inputs.cohort)
    return chosen, inputs


def check_count(subjects: int, most: int) -> None:
    if subjects > most:
        raise LimitError(
            f"This request may hold at most {most:,} subjects. Split it, or use `cortexserve cohort`."
        )


def read_table(rows: list[Raw], name: str, width: int) -> np.ndarray:
    """`read_rows`, which parses a row in one call, for rows no longer than `width` numbers can be."""
    if max(map(len, rows), default=0) > BYTES_PER_VALUE * width:
        raise InputError(f"A row of {name} is far longer than {width:,} numbers.", "wrong_shape")
    return read_rows(rows, name, nullable=True)


def _read(
    data: bytes, query: dict[str, str], kind: type[Body], atlas: Atlas, most: int
) -> tuple[Body, Cohort]:
    body = _read_options(query, kind)
    if is_npy(data):
        return body, _with_facts(_read_npy(unpack_npy(data), body, atlas, most), body)
    asked, body, defaults = body, read_json(data, kind), kind()
    for name in query:
        if getattr(body, name) not in (getattr(defaults, name), getattr(asked, name)):
            raise InputError(f"The query and the body give different values of {name}: give one.")
        setattr(body, name, getattr(asked, name))
    return body, _with_facts(body.read(atlas, most), body)


def _read_options(texts: Mapping[str, str], kind: type[Chosen]) -> Chosen:
    names = [name for name in kind.__struct_fields__ if name not in JSON_ONLY]
    if not set(texts) <= set(names):
        raise InputError(f"The query or form of this route takes only {', '.join(names)}.")
    options = kind()
    for field in msgspec.structs.fields(kind):
        if field.name in texts:
            try:
                setattr(options, field.name, msgspec.convert(texts[field.name], field.type, strict=False))
            except msgspec.ValidationError:
                raise InputError(f"The value of {field.name} is not one that it takes: see /docs.") from None
    return options


def _read_npy(array: np.ndarray, body: Subjects, atlas: Atlas, most: int) -> Cohort:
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
    return body.standardised(kind, array, atlas)


def _subject_table(raw: Raw, number: int, atlas: Atlas) -> np.ndarray:
    try:
        rows = msgspec.json.decode(raw, type=list[Raw])
    except msgspec.ValidationError:
        raise InputError(f"Subject {number} must be a list of rows of numbers.", "wrong_shape") from None
    _check_length(len(rows))
    return read_table(rows, f"subject {number}", max(atlas.n_parcels, limits.TIME_POINTS))


def _check_length(rows: int) -> None:
    if rows > limits.TIME_POINTS:
        raise LimitError(f"A time series has at most {limits.TIME_POINTS:,} points: send its matrix.")


def _with_facts(cohort: Cohort, body: Subjects) -> Cohort:
    """Add what the request says about its subjects."""
    count, phenotype = len(cohort), body.phenotype or {}
    if body.site is not None and body.sites is not None and set(map(str, body.sites)) != {body.site}:
        raise InputError("site and sites disagree: give one.")
    if len(phenotype) > limits.PHENOTYPE_COLUMNS:
        raise LimitError(f"phenotype holds at most {limits.PHENOTYPE_COLUMNS:,} columns.")
    lists = {name: getattr(body, name) for name in ("ids", "mean_fd", "labels", "read_as", "flags")}
    lists["sites"] = body.sites if body.site is None else [body.site] * count
    lengths = body.n_timepoints
    lists["n_timepoints"] = [lengths] * count if isinstance(lengths, float) else lengths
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
