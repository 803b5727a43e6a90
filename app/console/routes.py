"""The static files of the console and of `/docs`. They need no key."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse

from app.http.responses import json_response

router = APIRouter(include_in_schema=False)

FOLDER = Path(__file__).parent
# Not left to `mimetypes`, which on Windows may call a module plain text.
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# These need no key, so a request picks from this list and never names a path on disk.
FILES = {file.relative_to(FOLDER).as_posix(): file for file in FOLDER.rglob("*") if file.suffix in TYPES}

POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; "
    # The cohort report's frame inherits this policy, and holds its own styles and pictures.
    "style-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-src blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
HEADERS = {
    "content-security-policy": POLICY,
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@router.get("/")
async def page() -> Response:
    return await static_file("index.html")


@router.get("/docs")
async def api_page() -> Response:
    return await static_file("docs/index.html")


@router.get("/console/openapi.json")
async def bare_description(request: Request) -> Response:
    """Without the examples, which tell of the models served."""
    return json_response(request.app.state.bare_description())


@router.get("/console/{name:path}")
async def static_file(name: str) -> Response:
    if name not in FILES:
        raise HTTPException(404)
    return FileResponse(FILES[name], headers=HEADERS, media_type=TYPES[FILES[name].suffix])
