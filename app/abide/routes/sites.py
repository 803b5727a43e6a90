"""`/abide/sites`: adding, listing and deleting the offsets of sites that the model was not trained on."""

from typing import Annotated, Literal

import numpy as np
from fastapi import Request, Response
from msgspec import Meta, Struct

from app.abide.openapi import documented_input
from app.abide.requests import Subjects, read_subjects
from app.abide.routes.scoring import Answer
from app.abide.serving import abide_router, connectomes_of
from app.http.bodies import json_response
from app.http.openapi import documented
from app.report.analysis import has_one_diagnosis
from cortexserve.cohort import Cohort
from cortexserve.errors import InputError
from cortexserve.wire import limits
from models.connectome.base import NOTICE
from models.connectome.sites import estimate_site

router = abide_router("/sites")

REFERENCE = (
    "Whom to estimate from: all, the controls by `labels` (everyone, if there are none), or a true or false "
    "for each subject. A reference group is moved to the training subjects' controls."
)


class SiteRequest(Subjects, kw_only=True):
    """Ten or more subjects of one site, which `site` or `sites` names."""

    reference: Annotated[list[bool] | Literal["all", "controls"] | None, Meta(description=REFERENCE)] = None
    replace: Annotated[bool, Meta(description="Replace a stored site of this name")] = False


class SiteAnswer(Answer):
    """`shrinkage` is the share of the site's difference that its offset keeps, in each feature space."""

    site: str
    subjects: int
    shrinkage: list[float]
    replaced: bool


class SiteList(Struct):
    model: str
    stored: list[str]
    trained: list[str]


@router.post("", openapi_extra=documented_input(SiteAnswer, SiteRequest))
async def add_site(request: Request) -> Response:
    """Estimate a site's offset and QC reference. It is stored before it is acknowledged."""
    serving = connectomes_of(request)
    body, cohort = await read_subjects(request, SiteRequest, limits.SITE_SUBJECTS)
    name, controls = _name(cohort), _controls(body, cohort)
    await serving.check_site(name, body.replace)
    site = await serving.analyses.run(estimate_site, serving.shared(), cohort, controls)
    replaced = await serving.store_site(name, site, body.replace)
    facts = name, int(site["subjects"][0]), site["shrinkage"].tolist(), replaced
    return json_response(SiteAnswer(serving.model.name, NOTICE, *facts))


@router.get("", openapi_extra=documented(SiteList))
async def list_sites(request: Request) -> Response:
    """The sites that have an offset for the model served."""
    serving = connectomes_of(request)
    return json_response(
        SiteList(serving.model.name, await serving.site_names(), sorted(serving.model.sites))
    )


@router.delete("/{site:path}", status_code=204, openapi_extra=documented(None))
async def delete_site(request: Request, site: str) -> Response:
    """Forget a stored site."""
    await connectomes_of(request).delete_site(site)
    return Response(status_code=204)


def _name(cohort: Cohort) -> str:
    name, *others = set(cohort.sites)
    if others or name is None:
        raise InputError(
            "All subjects must be of one site. Name it in `site`, and send each site on its own."
        )
    # Any other name could not be written in the path that deletes it.
    if len(name) > limits.NAME_LENGTH or not name.isprintable() or {".", ".."} & set(name.split("/")):
        raise InputError(f"A site's name is up to {limits.NAME_LENGTH} printable characters, not only dots.")
    return name


def _controls(body: SiteRequest, cohort: Cohort) -> np.ndarray | None:
    if isinstance(body.reference, list):
        return np.array(body.reference, bool)
    if body.reference == "controls":
        return cohort.labels == 0 if np.isfinite(cohort.labels).any() else np.ones(len(cohort), bool)
    if body.reference is None and has_one_diagnosis(cohort):
        raise InputError(
            "These subjects all have one diagnosis, so removing their mean would remove it too. Estimate "
            "from controls with reference=controls, or insist with reference=all.",
            "sites_confounded",
        )
    return None
