"""Probes, metrics and the models served."""

from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import PlainTextResponse

from app.decoding.sessions import sessions_of
from app.service import Service
from cortexserve import __version__
from cortexserve.errors import UnavailableError

router = APIRouter(tags=["operations"])


@router.get("/healthz")
async def health() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok"}


@router.get("/readyz")
async def ready(request: Request) -> dict[str, str]:
    """The decoders are making progress. The database does not count, since live bins go on without it."""
    for name, runner in sessions_of(request).runners.items():
        if not await runner.is_ready():
            raise UnavailableError(f"{name} is stuck or failing: restart this replica.", "not_ready")
    return {"status": "ready"}


@router.get("/models")
async def models(request: Request) -> dict[str, Any]:
    """What is served, on which device, and whether each decoder keeps up. `decoder` is the default one."""
    service: Service = request.app.state.service
    decoders = {name: runner.describe() for name, runner in service.sessions.runners.items()}
    return {
        "version": __version__,
        "decoder": next(iter(decoders.values())),
        "decoders": decoders,
        "connectome": service.connectomes.description,
    }


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics() -> Response:
    """Prometheus metrics."""
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)
