"""`POST /abide/explain` and `/abide/cluster`."""

from typing import Annotated, Any

import numpy as np
from fastapi import Request, Response
from msgspec import Meta, Struct

from app.abide.openapi import documented_input
from app.abide.requests import KINDS, Rows, Subjects, check_count, read_subjects, read_table
from app.abide.routes.scoring import Answer, assessed, count_flags
from app.abide.serving import abide_router, connectomes_of
from app.http.long_answers import long_response
from cortexserve.atlas import Atlas
from cortexserve.cohort import Cohort
from cortexserve.errors import InputError
from cortexserve.wire import limits
from models.connectome.base import NOTICE
from models.connectome.clusters import MOST_CLUSTERS, covariates, find_clusters
from models.connectome.explain import MOST_STEPS, Attributions

router = abide_router()

LARGEST_VALUE = 1e6


class ExplainRequest(Subjects, kw_only=True):
    top: Annotated[int, Meta(ge=1, le=limits.TOP_EDGES)] = 20
    steps: Annotated[int, Meta(ge=2, le=MOST_STEPS, description="Points along the path")] | None = None


class Edge(Struct):
    """`edge` is the position in a vector. `direction` is 1 if a stronger edge raises the score, else −1."""

    edge: int
    parcels: list[str]
    networks: list[str]
    attribution: float
    importance: float
    direction: int


class ExplainAnswer(Answer):
    """In log-odds from the training subjects' mean, averaged over the `subjects`. `completeness_error` is
    the worst subject's gap between its attributions' sum and its change. `flagged` counts QC flags."""

    subjects: int
    edges: list[Edge]
    logit_change: float
    completeness_error: float
    flagged: dict[str, int]


@router.post("/explain", openapi_extra=documented_input(ExplainAnswer, ExplainRequest))
async def explain_scores(request: Request) -> Response:
    """The edges behind one subject's score or a group's. It needs a checkpoint trained with labels."""
    serving = connectomes_of(request)
    body, cohort = await read_subjects(request, ExplainRequest)
    totals = Attributions(serving.model, await serving.sites(cohort.sites), body.steps)
    await serving.in_slices(request, totals.add, cohort, min(totals.at_once, serving.slice))
    found = await serving.arrays.run(totals.explanation, body.top, always=True)
    flagged = count_flags(await assessed(request, cohort))
    answer = ExplainAnswer(
        serving.model.name, NOTICE, found.subjects, [], found.logit_change, found.completeness_error, flagged
    )
    return long_response(answer, "edges", found.edges)


class ClusterRequest(Subjects, kw_only=True):
    """Connectomes as for /abide/embed, or the `embeddings` that it gave."""

    embeddings: Rows | None = None
    max_clusters: Annotated[int, Meta(ge=2, le=MOST_CLUSTERS)] = 6
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0

    def read(self, atlas: Atlas, most: int) -> Cohort:
        """With `embeddings`, the cohort's vectors are those."""
        if self.embeddings is None:
            return super().read(atlas, most)
        if any(getattr(self, kind) for kind in KINDS):
            raise InputError("Give connectomes or embeddings, not both.")
        check_count(len(self.embeddings), most)
        table = read_table(self.embeddings, "embeddings", limits.EMBEDDING_WIDTH)
        if not (2 <= table.shape[1] <= limits.EMBEDDING_WIDTH and (np.abs(table) <= LARGEST_VALUE).all()):
            raise InputError(
                f"Each embedding is 2 to {limits.EMBEDDING_WIDTH:,} numbers within ±{LARGEST_VALUE:,.0f}."
            )
        return Cohort([str(row + 1) for row in range(len(table))], table)


class Member(Struct):
    id: str
    cluster: int
    coordinates: list[float]
    flags: list[str]


class ClusterAnswer(Answer):
    """`clusters` is 1 for no subtypes. `stability` means little unless it is above `null_stability`, which
    one Gaussian reaches. `associations` sets the clusters against site, motion and the phenotype."""

    clusters: int
    finding: str
    sizes: list[int]
    subjects: list[Member]
    candidates: list[dict[str, float]]
    stability: float | None
    null_stability: float | None
    associations: list[dict[str, Any]]


@router.post("/cluster", openapi_extra=documented_input(ClusterAnswer, ClusterRequest))
async def cluster(request: Request) -> Response:
    """Subtypes among ten or more subjects, or the finding that there are none."""
    serving = connectomes_of(request)
    body, cohort = await read_subjects(request, ClusterRequest)
    results = [] if body.embeddings else await assessed(request, cohort)

    def answer() -> Response:
        variables = covariates(cohort)
        if not results:
            del variables["mean_connectivity"]
        embeddings = np.array([one.embedding for one in results]) if results else cohort.vectors
        found = find_clusters(embeddings, variables, body.max_clusters, body.seed)
        members = (
            Member(name, int(label), point.tolist(), results[row].flags if results else [])
            for row, (name, label, point) in enumerate(
                zip(cohort.ids, found.labels, found.coordinates, strict=True)
            )
        )
        head = ClusterAnswer(
            serving.model.name,
            NOTICE,
            clusters=found.clusters,
            finding=found.finding,
            sizes=np.bincount(found.labels).tolist(),
            subjects=[],
            candidates=found.candidates,
            stability=found.stability,
            null_stability=found.null_stability,
            associations=found.associations,
        )
        return long_response(head, "subjects", members)

    return await serving.analyses.run(answer, always=bool(results))
