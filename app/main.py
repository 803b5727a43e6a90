"""The application: `uvicorn app.main:app`, or `cortexserve serve`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from app.abide import openapi as connectomes_openapi
from app.abide.routes import analyses as abide_analyses
from app.abide.routes import files as abide_files
from app.abide.routes import scoring as abide
from app.abide.routes import sites as abide_sites
from app.abide.serving import Connectomes
from app.console import routes as console
from app.decoding.routes import calibrate, decode, sessions
from app.decoding.routes import websocket as stream
from app.http import operations
from app.http.gate import Gate
from app.http.openapi import add_examples
from app.logs import configure_logs
from app.service import Service
from app.settings import Settings, read_settings
from cortexserve import __version__
from cortexserve.errors import InputError

DESCRIPTION = """Spikes to muscle activity in real time, and fMRI connectome embeddings and QC.
For research only, never diagnosis. To try decoding here, run the `/calibrate` example first."""

HTTP_ERRORS = {
    404: ("not_found", "There is no such route: /docs lists them."),
    405: ("method_not_allowed", "This route does not take that method: see /docs."),
}


def create_app(settings: Settings, service: Service | None = None) -> FastAPI:
    """The models load when the server starts, unless a `service` has loaded them already."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        configure_logs()
        app.state.service = service or Service(settings)
        app.state.connectomes = Connectomes(app.state.service)
        async with app.state.service.running():
            with closing(app.state.connectomes):
                yield

    app = FastAPI(
        title="cortexserve",
        version=__version__,
        description=DESCRIPTION,
        lifespan=lifespan,
        redoc_url=None,
        # FastAPI would offer requests, brain data and all, to any OpenTelemetry provider in the process.
        telemetry={"tracing": False, "metrics": False, "logs": False},
        exception_handlers={HTTPException: _refuse, RequestValidationError: _refuse},
    )
    connectomes = abide, abide_analyses, abide_sites, abide_files
    for routes in (calibrate, decode, stream, sessions, *connectomes, operations, console):
        app.include_router(routes.router)
    app.add_middleware(Gate, settings=settings, decode=decode.decode)
    add_examples(
        app,
        lambda: (
            calibrate.examples(app.state.service)
            | connectomes_openapi.examples(app.state.service.connectome.atlas)
        ),
    )
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    """Pass FastAPI's own refusals on to the gate as ours, without the input that they would repeat."""
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        raise InputError(f"{first['loc'][-1]}: {first['msg']}.")
    assert isinstance(error, HTTPException)
    code, detail = HTTP_ERRORS.get(error.status_code, ("invalid_input", str(error.detail)))
    refusal = InputError(detail, code)
    refusal.status = error.status_code
    raise refusal


app = create_app(read_settings())
