"""The `/abide` routes. FastAPI reads each query; a worker reads the body and writes the answer."""

import inspect
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from app.abide import jobs
from app.abide.requests import (
    BODIES,
    ClusterOptions,
    ExplainOptions,
    QcOptions,
    ReadOptions,
    ReportOptions,
    SimulatedFiles,
    SiteOptions,
    SubjectOptions,
)
from app.abide.serving import connectomes_of
from app.abide.worker import Work
from app.http.openapi import BINARY, NPY_ANSWER, takes
from cortexserve.wire import connectomes as wire

router = APIRouter(prefix="/abide", tags=["connectomes"])


def _takes_subjects(options: type[ReadOptions]) -> dict[str, Any]:
    """A route's `openapi_extra`. Every route takes files; one that takes subjects as JSON takes .npy too."""
    extra = takes(BODIES.get(options, SimulatedFiles), npy=options in BODIES)
    file = BINARY["schema"]
    files = {"files": {"type": "array", "items": file, "minItems": 1}, "phenotype": file, "atlas_image": file}
    files |= {"exclude": file} if options is ReportOptions else {}
    fields = files | options.model_json_schema()["properties"]
    form = {"type": "object", "required": ["files"], "properties": fields}
    extra["requestBody"]["content"]["multipart/form-data"] = {"schema": form}
    return extra


def _post(path: str, work: Work, kind: type[ReadOptions], **answer: Any) -> None:
    """Add a route that only has a worker do `work`, whose name and docstring describe it at /docs."""
    name, description = work.__name__, inspect.getdoc(work)

    @router.post(path, name=name, description=description, openapi_extra=_takes_subjects(kind), **answer)
    async def route(request: Request, options: Annotated[kind, Query()]) -> Response:  # type: ignore[valid-type]
        return await connectomes_of(request).run(request, work, options)


_post("/embed", jobs.embed, SubjectOptions, response_model=wire.EmbedAnswer, responses=NPY_ANSWER)
_post("/qc", jobs.qc, QcOptions, response_model=wire.QcAnswer)
_post("/explain", jobs.explain_scores, ExplainOptions, response_model=wire.ExplainAnswer)
_post("/cluster", jobs.cluster, ClusterOptions, response_model=wire.ClusterAnswer)


@router.post("/sites", openapi_extra=_takes_subjects(SiteOptions))
async def add_site(request: Request, options: Annotated[SiteOptions, Query()]) -> wire.SiteAnswer:
    """Estimate a site's offset and QC reference. It is stored before it is acknowledged."""
    serving = connectomes_of(request)
    answer, data, may_replace = await serving.run(request, jobs.new_site, options)
    return replace(answer, replaced=await serving.store_site(answer.site, data, may_replace))


@router.get("/sites")
async def list_sites(request: Request) -> wire.SiteList:
    """The sites that have an offset for the model served."""
    serving = connectomes_of(request)
    model = serving.description
    return wire.SiteList(model["name"], await serving.site_names(), model["sites"])


@router.delete("/sites/{site:path}", status_code=204)
async def delete_site(request: Request, site: str) -> None:
    """Forget a stored site."""
    await connectomes_of(request).delete_site(site)


_post("/read", jobs.read, ReadOptions, response_model=wire.ReadAnswer)
_post("/variables", jobs.list_variables, ReadOptions, response_model=wire.Variables)
_REPORT = {200: {"content": {"text/html": {}, "application/zip": BINARY}}}
_post("/report", jobs.report, ReportOptions, response_class=Response, responses=_REPORT)
