"""What the `/abide` routes answer. The service writes these, /docs shows them and the client reads them."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

from cortexserve.wire.flags import Severity

Values = Literal["z", "r"]
Order = Literal["auto", "upper", "lower", "upper-17", "lower-17"]
Picked = TypeVar("Picked")


def pick(kind: type[Picked], source: object, /, **others: Any) -> Picked:
    """A dataclass with the fields in `others`, and else with those of `source` that have the same names."""
    names = (one.name for one in fields(kind) if hasattr(source, one.name))  # type: ignore[arg-type]
    return kind(**{name: getattr(source, name) for name in names} | others)


@dataclass
class FileUse:
    """What became of a file. `scan` is the id that it went into, if just one. `detail` says as what it was
    used, or why it was not."""

    file: str
    status: Literal["used", "passed_over", "unreadable"]
    scan: str
    detail: str


@dataclass
class FromModel:
    """For an upload, `account` says what became of each file, and `columns` which of a table's were used."""

    model: str
    notice: str
    account: list[FileUse] = field(default_factory=list, kw_only=True)
    columns: dict[str, str] = field(default_factory=dict, kw_only=True)


@dataclass
class Qc:
    """`z` sets the error against held-out training subjects'. `severity` is that of the gravest flag, and
    `faulty_parcels` names the parcels by flag."""

    reconstruction_mse: float
    z: float | None
    flags: list[str]
    severity: Severity | None
    faulty_parcels: dict[str, list[str]]


@dataclass
class FullQc(Qc):
    """`review_score` ranks scans for a person to look at: higher is worse."""

    review_score: float | None
    worst_parcels: list[dict[str, str | float | None]]


@dataclass
class Scored:
    """`prediction` is the probability of the target's first group, or its value. Where it is null,
    `withheld` says why. `asd_score` repeats it if the target is autism."""

    id: str
    read_as: str
    prediction: float | None
    withheld: str | None
    asd_score: float | None
    qc: Qc


@dataclass
class EmbeddedSubject(Scored):
    """`prediction` is the probability of the target's first group, or its value. Where it is null,
    `withheld` says why. `read_as` says how the input was understood."""

    embedding: list[float]


@dataclass
class CheckedSubject(Scored):
    """`reconstruction` is left out unless it was asked for."""

    qc: FullQc
    reconstruction: list[float] = field(default_factory=list)


@dataclass
class Assessments(FromModel):
    """`target` has the `name`, `kind` and `groups` of what is predicted, if anything is. `shared_fault` is
    what is wrong with most of these subjects. The flags raised each have a meaning, a severity and advice."""

    target: dict[str, Any] | None
    shared_fault: str | None
    flag_meanings: dict[str, str]
    flag_severities: dict[str, Severity]
    flag_advice: dict[str, str]


@dataclass
class EmbedAnswer(Assessments):
    subjects: list[EmbeddedSubject]


@dataclass(frozen=True)
class SiteFinding:
    """`site` is null for the subjects that name no site; `parcel` is null unless the flag is about one."""

    site: str | None
    flag: str
    parcel: str | None
    subjects: int
    of: int
    detail: str


@dataclass(frozen=True)
class Motion:
    """QC-FC: how the edges correlate with mean framewise displacement, within sites.

    `share_significant` is at p < 0.05 uncorrected, so 0.05 is chance. `distance_dependence` is Spearman's
    correlation of those r with the edges' lengths, or null for an atlas without centroids.
    """

    subjects: int
    median_absolute_r: float
    share_significant: float
    distance_dependence: float | None


@dataclass
class QcAnswer(Assessments):
    """`duplicates` groups subjects by position, from 0."""

    subjects: list[CheckedSubject]
    duplicates: list[list[int]]
    site_findings: list[SiteFinding]
    motion: Motion | None


@dataclass
class Edge:
    """`edge` is the position in a vector. `direction` is 1 if a stronger edge raises the score, else −1."""

    edge: int
    parcels: list[str]
    networks: list[str]
    attribution: float
    importance: float
    direction: int


@dataclass
class ExplainAnswer(FromModel):
    """In log-odds from the training subjects' mean, averaged over the `subjects`. `completeness_error` is
    the worst subject's gap between its attributions' sum and its change. `flagged` counts QC flags, and
    `withheld` the subjects that were left out for having no prediction, by cause."""

    subjects: int
    edges: list[Edge]
    logit_change: float
    completeness_error: float
    flagged: dict[str, int]
    withheld: dict[str, int]


@dataclass
class Member:
    """A broken scan has no cluster and no coordinates."""

    id: str
    cluster: int | None
    coordinates: list[float] | None
    flags: list[str]


@dataclass
class Subtypes(FromModel):
    """`clusters` is 1 for no subtypes. `stability` means little unless it is above `null_stability`, which
    one Gaussian reaches. `associations` sets the clusters against site, motion and the phenotype."""

    clusters: int
    finding: str
    sizes: list[int]
    candidates: list[dict[str, int | float]]
    stability: float | None
    null_stability: float | None
    associations: list[dict[str, Any]]


@dataclass
class ClusterAnswer(Subtypes):
    """`clusters` is 1 where there are no subtypes, and `finding` says so in words. Compare `stability` with
    `null_stability`, which data with no subtypes gets. `associations` are what the clusters follow."""

    subjects: list[Member]


@dataclass
class SiteAnswer(FromModel):
    """`shrinkage` is the share of the site's difference that its offset keeps, in each feature space.
    `left_out` gives the positions, from 0, of the broken scans, which had no part in it."""

    site: str
    subjects: int
    left_out: list[int]
    shrinkage: list[float]
    replaced: bool


@dataclass
class SiteList:
    model: str
    stored: list[str]
    trained: list[str]


@dataclass
class ReadAnswer:
    """A request for the routes that score, as it stands. null is missing or unknown.

    `variables` may be a report's target or covariates: each has its `name`, its `kind`, number or text,
    and the count of each of its `values` if they are few. `targets` are the comparisons that they suggest.
    """

    ids: list[str]
    read_as: list[str]
    flags: list[list[str]]
    sites: list[str | None]
    labels: list[int | None]
    n_timepoints: list[float | None]
    mean_fd: list[float | None]
    phenotype: dict[str, list[float | str | None]]
    unreadable: list[dict[str, str]]
    rows_without_subject: list[str]
    subjects_without_row: list[str]
    files: list[list[str]]
    account: list[FileUse]
    columns: dict[str, str]
    vectors: list[list[float | None]]
    values: Values = "z"
    order: Order = "upper"
    variables: list[dict[str, Any]] = field(default_factory=list)
    targets: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Variables:
    """Those two fields of the answer of /abide/read."""

    variables: list[dict[str, Any]]
    targets: list[dict[str, Any]]
