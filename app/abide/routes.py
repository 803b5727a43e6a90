"""The `/abide` routes. FastAPI reads each query; a worker reads the body and writes the answer."""

from dataclasses import replace
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from app.abide import jobs
from app.abide.openapi import takes_subjects
from app.abide.requests import (
    ClusterOptions,
    ExplainOptions,
    QcOptions,
    ReadOptions,
    ReportOptions,
    SiteOptions,
    SubjectOptions,
)
from app.abide.serving import connectomes_of
from app.http.openapi import BINARY
from app.http.responses import wants_npy
from cortexserve.wire import connectomes as wire
from cortexserve.wire import limits
from cortexserve.wire.frames import NPY_TYPE

router = APIRouter(prefix="/abide", tags=["connectomes"])


@router.post(
    "/embed",
    response_model=wire.EmbedAnswer,
    responses={200: {"content": {NPY_TYPE: BINARY}}},
    openapi_extra=takes_subjects(SubjectOptions),
)
async def embed(request: Request, options: Annotated[SubjectOptions, Query()]) -> Response:
    """Embed, score and check each subject. A .npy body gets the embeddings as .npy, unless Accept is JSON."""
    npy_if = {sent_npy: wants_npy(request, sent_npy) for sent_npy in (False, True)}
    return await connectomes_of(request).run(request, partial(jobs.embed, npy_if=npy_if), options)


@router.post("/qc", response_model=wire.QcAnswer, openapi_extra=takes_subjects(QcOptions))
async def qc(request: Request, options: Annotated[QcOptions, Query()]) -> Response:
    """Each subject's faults and worst parcels; and duplicates, what holds for whole sites, and QC-FC."""
    return await connectomes_of(request).run(request, jobs.qc, options)


@router.post("/explain", response_model=wire.ExplainAnswer, openapi_extra=takes_subjects(ExplainOptions))
async def explain_scores(request: Request, options: Annotated[ExplainOptions, Query()]) -> Response:
    """The edges behind one subject's score or a group's. It needs a checkpoint trained with labels."""
    return await connectomes_of(request).run(request, jobs.top_edges, options)


@router.post("/cluster", response_model=wire.ClusterAnswer, openapi_extra=takes_subjects(ClusterOptions))
async def cluster(request: Request, options: Annotated[ClusterOptions, Query()]) -> Response:
    """Subtypes among ten or more subjects, or the finding that there are none."""
    return await connectomes_of(request).run(request, jobs.cluster, options)


@router.post("/sites", openapi_extra=takes_subjects(SiteOptions))
async def add_site(request: Request, options: Annotated[SiteOptions, Query()]) -> wire.SiteAnswer:
    """Estimate a site's offset and QC reference. It is stored before it is acknowledged."""
    serving = connectomes_of(request)
    answer, data, may_replace = await serving.run(request, jobs.new_site, options, limits.SITE_SUBJECTS)
    return replace(answer, replaced=await serving.store_site(answer.site, data, may_replace))


@router.get("/sites")
async def list_sites(request: Request) -> wire.SiteList:
    """The sites that have an offset for the model served."""
    serving = connectomes_of(request)
    return wire.SiteList(
        serving.description["name"], await serving.site_names(), serving.description["sites"]
    )


@router.delete("/sites/{site:path}", status_code=204)
async def delete_site(request: Request, site: str) -> None:
    """Forget a stored site."""
    await connectomes_of(request).delete_site(site)


@router.post("/read", response_model=wire.ReadAnswer, openapi_extra=takes_subjects(ReadOptions))
async def read(request: Request, options: Annotated[ReadOptions, Query()]) -> Response:
    """Files as vectors in the cohort's convention. An unreadable file is listed, and does not stop the rest.

    An image sent without `atlas_image` makes nilearn download Schaefer-100, once.
    """
    return await connectomes_of(request).run(request, jobs.read, options)


@router.post("/variables", openapi_extra=takes_subjects(ReadOptions))
async def list_variables(request: Request, options: Annotated[ReadOptions, Query()]) -> wire.Variables:
    """The columns of the files' table that a report could predict or allow for."""
    return await connectomes_of(request).run(request, jobs.variables, options)


@router.post(
    "/report",
    response_class=Response,
    responses={200: {"content": {"text/html": {}, "application/zip": BINARY}}},
    openapi_extra=takes_subjects(ReportOptions),
)
async def report(request: Request, options: Annotated[ReportOptions, Query()]) -> Response:
    """The HTML report of `cortexserve cohort`, or a zip of all that it writes. Nothing is stored."""
    return await connectomes_of(request).run(request, jobs.report, options, limits.REPORT_SUBJECTS)
