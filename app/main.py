"""The application: `uvicorn app.main:app`, or `cortexserve serve`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from app import operations
from app.abide import openapi as connectomes_openapi
from app.abide import routes as abide
from app.console import routes as console
from app.decoding.routes import calibrate, decode, feedback, sessions, websocket
from app.http.errors import HANDLERS, REFUSALS
from app.http.gate import Gate
from app.http.launcher import run_server
from app.http.openapi import add_examples
from app.logs import configure_logs
from app.service import Service
from app.settings import Settings, read_settings
from cortexserve import __version__

DESCRIPTION = """Spikes to muscle activity in real time, and fMRI connectome embeddings and QC.
For research only, never diagnosis. To try decoding here, run the `/calibrate` example first."""


def create_app(settings: Settings | None = None, service: Service | None = None) -> FastAPI:
    """The settings are read and the models load when the server starts, unless a `service` has them."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        configure_logs()
        app.state.service = service or Service(settings or read_settings())
        async with app.state.service.running():
            yield

    app = FastAPI(
        title="cortexserve",
        version=__version__,
        description=DESCRIPTION,
        lifespan=lifespan,
        redoc_url=None,
        # FastAPI would offer requests, brain data and all, to any OpenTelemetry provider in the process.
        telemetry={"tracing": False, "metrics": False, "logs": False},
        exception_handlers=HANDLERS,
        responses=REFUSALS,
    )
    # The router tries its routes in order, and takes longer over those of an included router.
    app.router.routes[:0] = decode.router.routes
    for routes in (calibrate, feedback, websocket, sessions, abide, operations, console):
        app.include_router(routes.router)
    app.add_middleware(Gate)
    add_examples(
        app,
        lambda: (
            calibrate.examples(app.state.service.sessions.runner(None).decoder)
            | connectomes_openapi.examples(app.state.service.connectomes.description["parcels"])
        ),
    )
    return app


def serve(settings: Settings, host: str, port: int) -> None:
    configure_logs(whole_process=True)
    service = Service(settings)
    run_server(create_app(service=service), service.sessions.is_busy, host, port)


app = create_app()
