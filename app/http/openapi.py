"""What FastAPI cannot see for OpenAPI: bodies that a worker parses, and the key."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from cortexserve.wire.frames import NPY_TYPE

BINARY = {"schema": {"type": "string", "format": "binary"}}
KEY = {"type": "http", "scheme": "bearer", "description": "The service's CORTEXSERVE_API_KEY, if it has one"}
NPY_ANSWER: dict[int | str, dict[str, Any]] = {200: {"content": {NPY_TYPE: BINARY}}}


def takes(model: type[BaseModel], npy: bool = False) -> dict[str, Any]:
    """The `openapi_extra` of a route that leaves the parsing of its body to a worker."""
    schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
    content = {"application/json": {"schema": schema}} | ({NPY_TYPE: BINARY} if npy else {})
    return {"requestBody": {"required": True, "content": content}}


def asks(model: type[BaseModel]) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its own query."""
    schema = model.model_json_schema()
    parameters = [
        {"name": name, "in": "query", "required": name in schema["required"], "schema": field}
        for name, field in schema["properties"].items()
    ]
    return {"parameters": parameters}


def describe(app: FastAPI) -> dict[str, Any]:
    spec = FastAPI.openapi(app)
    spec["components"]["securitySchemes"] = {"key": KEY}
    spec["security"] = [{"key": []}, {}]
    for path in spec["paths"].values():
        for operation in path.values():
            operation["responses"].pop("422", None)  # FastAPI's own shape, which we never send
            for content in operation.get("requestBody", {}).get("content", {}).values():
                spec["components"]["schemas"] |= content["schema"].pop("$defs", {})
    # In the order that they can be tried: a session begins with a calibration, and ends when it is deleted.
    last = "/sessions/{session_id}"
    spec["paths"] = {"/calibrate": None} | spec["paths"]
    spec["paths"][last] = spec["paths"].pop(last)
    return spec
