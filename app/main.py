"""The application: `uvicorn app.main:app`, or `cortexserve serve`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache

from fastapi import FastAPI

from app import operations
from app.abide import routes as abide
from app.console import routes as console
from app.console import simulations
from app.decoding.routes import calibrate, decode, feedback, sessions, websocket
from app.examples import with_examples
from app.http.errors import HANDLERS, REFUSALS
from app.http.gate import Gate
from app.http.launcher import run_server
from app.http.openapi import describe
from app.logs import configure_logs
from app.service import Service
from app.settings import Settings, read_settings
from cortexserve import __version__

DESCRIPTION = """Spikes to muscle activity in real time, and fMRI connectome embeddings and QC.
For research only, never diagnosis.

Open a route and press **Execute**. The examples run from the top down, since `/decode` needs a calibrated
session. If the service has a key, press **Authorize** first. Live rigs can also use the WebSocket
`/decode/stream`."""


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
        docs_url=None,
        redoc_url=None,
        # FastAPI would offer requests, brain data and all, to any OpenTelemetry provider in the process.
        telemetry={"tracing": False, "metrics": False, "logs": False},
        exception_handlers=HANDLERS,
        responses=REFUSALS,
    )
    # The router tries its routes in order, and takes longer over those of an included router.
    app.router.routes[:0] = decode.router.routes
    for routes in (calibrate, feedback, websocket, sessions, abide, operations, simulations, console):
        app.include_router(routes.router)
    app.add_middleware(Gate)
    app.state.bare_description = cache(lambda: describe(app))
    app.openapi = cache(lambda: with_examples(app.state.bare_description(), app.state.service))  # type: ignore[method-assign]
    return app


def serve(settings: Settings, host: str, port: int) -> None:
    configure_logs(whole_process=True)
    service = Service(settings)
    run_server(create_app(service=service), service.sessions.is_busy, host, port)


app = create_app()
