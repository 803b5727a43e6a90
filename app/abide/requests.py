"""What each `/abide` route takes: its options, from a query or a form, and its JSON body."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, Field, PlainValidator, WithJsonSchema

from app.http.requests import Body
from cortexserve.errors import InputError, LimitError
from cortexserve.wire import limits
from cortexserve.wire.connectomes import Order, Values
from models.connectome.analysis.selection import Listed
from models.connectome.clusters import MOST_CLUSTERS
from models.connectome.explain import MOST_STEPS
from models.connectome.statistics import permutations

Item = TypeVar("Item")
# Without `fail_fast`, a long list of wrong entries would cost an error for each.
Each = Annotated[list[Item], Field(fail_fast=True)]

_ROWS = {"type": "array", "items": {"type": "array", "items": {"type": ["number", "null"]}}}
# `as_table` checks the numbers of these, once the subjects have been counted.
Rows = Annotated[list[Any], WithJsonSchema(_ROWS)]
Tables = Annotated[list[Any], WithJsonSchema({"type": "array", "items": _ROWS})]

Id = Annotated[str, Field(max_length=limits.ID_LENGTH)]
Length = Annotated[float, Field(ge=0, le=1e9)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
ReaderFlag = Literal[
    "unknown_order",
    "missing_parcel",
    "flat_parcel",
    "missing_edges",
    "constant_edges",
    "thresholded",
    "partial_correlation",
    "scaled_values",
]
Columns = dict[str, list[float | bool | str | None]]


def _columns(given: Any) -> Columns:
    """pydantic's message would repeat the column's name."""
    try:
        columns = msgspec.convert(given, Columns)
    except msgspec.ValidationError:
        raise InputError("phenotype must give each column as a list of numbers or text.") from None
    if len(columns) > limits.PHENOTYPE_COLUMNS:
        raise LimitError(f"phenotype holds at most {limits.PHENOTYPE_COLUMNS:,} columns.")
    if any(len(name) > limits.ID_LENGTH for name in columns):
        raise InputError(f"The name of a phenotype column is at most {limits.ID_LENGTH} characters.")
    return columns


class ReadOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    values: Values | None = None
    order: Order = "auto"
    select: Each[Id] = Field([], description="For files: read only those with these entities, as desc=simple")
    id_column: Id | None = Field(None, description="The table's column of ids")
    site_column: Id | None = Field(None, description="The table's column of sites")
    tr: float | None = Field(None, description="For images: seconds between volumes")
    confounds: bool = Field(True, description="For images: regress the confounds sent with them")


class ReportOptions(ReadOptions):
    fit: bool | None = Field(
        None,
        description="Fit tangent on these subjects: the default unless a checkpoint for the target is served",
    )
    offsets: Literal["all", "controls", "none"] | None = None
    target: Id | None = Field(None, description="The column to predict: autism by default")
    groups: list[Id] | None = Field(None, description="Its case and then its control. Give the field twice")
    covariates: list[Id] | None = Field(
        None, description="A field for each column to adjust for. Motion is added unless one is none"
    )
    max_fd: float | None = Field(None, gt=0, description="Leave out scans with a greater mean FD, in mm")
    permutations: int = Field(permutations.DEFAULT, ge=permutations.FEWEST, le=permutations.MOST)
    seed: Seed = 0
    format: Literal["html", "zip"] = Field("html", description="zip holds all that the command writes")
    _listed: list[Listed] | None = None  # From the file in the field `exclude`.


class SubjectOptions(ReadOptions):
    kind: Literal["vectors", "matrices", "timeseries"] | None = Field(None, description="Of a .npy")
    site: Id | None = Field(None, description="The site of all subjects")
    n_timepoints: Length | None = None


class QcOptions(SubjectOptions):
    reconstruction: bool = Field(False, description="Add each subject's reconstructed edges")


class ExplainOptions(SubjectOptions):
    top: int = Field(20, ge=1, le=limits.TOP_EDGES)
    steps: int | None = Field(None, ge=2, le=MOST_STEPS, description="Points along the path")


class ClusterOptions(SubjectOptions):
    max_clusters: int = Field(6, ge=2, le=MOST_CLUSTERS)
    seed: Seed = 0


class SiteOptions(SubjectOptions):
    reference: Literal["all", "controls"] | None = Field(
        None,
        description="Whom to estimate from: all, or the controls by `labels` (everyone, if there are none), "
        "who are moved to the training subjects' controls",
    )
    replace: bool = Field(False, description="Replace a stored site of this name")


Simulated = Annotated[int, Field(ge=1, le=200, description="To try the route: make up so many subjects")]


class SimulatedFiles(Body):
    """In place of files."""

    simulated: Simulated


class Subjects(SubjectOptions, Body):
    """One of `vectors`, `matrices` and `timeseries` (time × parcels), each a list of subjects; null is
    missing. Other lists have one entry for each subject. From `read_as` on, the fields let the answer of
    /abide/read be sent as it is."""

    vectors: Rows | None = None
    matrices: Tables | None = None
    timeseries: Tables | None = None
    simulated: Simulated | None = None
    ids: Each[Id | int] | None = None
    sites: Each[Id | int | None] | None = None
    n_timepoints: Each[Length | None] | Length | None = None  # type: ignore[assignment]
    mean_fd: Each[Length | None] | None = None
    labels: Each[Literal[0, 1] | None] | None = Field(None, description="1 is ASD")
    phenotype: Annotated[Columns, PlainValidator(_columns, json_schema_input_type=Columns)] | None = None
    read_as: Each[str] | None = None
    flags: Each[Each[ReaderFlag]] | None = None
    variables: Each[dict[str, Any]] | None = None
    targets: Each[dict[str, Any]] | None = None
    unreadable: Each[dict[str, str]] | None = None
    rows_without_subject: Each[str] | None = None
    subjects_without_row: Each[str] | None = None
    files: Each[Each[str]] | None = None
    account: Each[dict[str, str]] | None = None
    columns: dict[str, str] | None = None


class QcRequest(Subjects, QcOptions):
    """Connectomes as for /abide/embed."""


class ExplainRequest(Subjects, ExplainOptions):
    """Connectomes as for /abide/embed."""


class ClusterRequest(Subjects, ClusterOptions):
    """Connectomes as for /abide/embed, or the `embeddings` that it gave."""

    embeddings: Rows | None = None


class SiteRequest(Subjects, SiteOptions):
    """Ten or more subjects of one site, which `site` or `sites` names. `reference` may also be a true or
    false for each subject."""

    reference: Each[bool] | Literal["all", "controls"] | None = None  # type: ignore[assignment]


# The JSON body that goes with a route's options. The other routes take files, or `SimulatedFiles`.
BODIES: dict[type[ReadOptions], type[Subjects]] = {
    SubjectOptions: Subjects,
    QcOptions: QcRequest,
    ExplainOptions: ExplainRequest,
    ClusterOptions: ClusterRequest,
    SiteOptions: SiteRequest,
}


@dataclass
class Sent:
    """A request as the service took it in. `query` holds the options that it named, of the route's `kind`.

    Only the worker joins its body's `pieces`. It may hold `most` subjects. `npy_if` says whether it wants
    .npy back, by whether it is one. An upload or a report comes with a `folder` for its files.
    """

    kind: type[ReadOptions]
    query: dict[str, Any]
    content_type: str
    pieces: list[bytes]
    most: int
    npy_if: dict[bool, bool]
    folder: Path | None = None

    @property
    def is_form(self) -> bool:
        return self.content_type.lower().startswith("multipart/form-data")
