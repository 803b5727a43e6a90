"""Probes, metrics and the models served."""

from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import PlainTextResponse

from app.http.bodies import json_response
from app.http.openapi import documented
from app.service import service_of
from cortexserve import __version__
from cortexserve.errors import UnavailableError

router = APIRouter(tags=["operations"])


@router.get("/healthz")
async def health() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok"}


@router.get("/readyz", openapi_extra=documented(None))
async def ready(request: Request) -> dict[str, str]:
    """The decoder is making progress. The database does not count, since streams go on without it."""
    if not await service_of(request).runner.is_ready():
        raise UnavailableError("The decoder is stuck or failing: restart this replica.", "not_ready")
    return {"status": "ready"}


@router.get("/models", openapi_extra=documented(dict[str, Any]))
async def models(request: Request) -> Response:
    """What is served, on which device, and whether the decoder keeps up with its bins there."""
    service = service_of(request)
    decoder = service.runner.decoder
    facts = {"name": decoder.name, "fingerprint": decoder.fingerprint, **decoder.description}
    facts |= {"needs_calibration": decoder.uncalibrated is None, **service.runner.speed()}
    return json_response(
        {"version": __version__, "decoder": facts, "connectome": service.connectome.describe()}
    )


@router.get("/metrics", response_class=PlainTextResponse, openapi_extra=documented(None))
async def metrics() -> Response:
    """Prometheus metrics."""
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)
