"""What FastAPI cannot see for OpenAPI: bodies that a worker parses, and examples that fit the models."""

from collections.abc import Callable, Mapping
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel

from cortexserve.wire.frames import NPY_TYPE

BINARY = {"schema": {"type": "string", "format": "binary"}}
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


def add_examples(app: FastAPI, examples: Callable[[], Mapping[str, Any]]) -> None:
    """`examples` gives a JSON body for each POST path. It is called once the models are loaded."""

    def openapi() -> dict[str, Any]:
        if app.openapi_schema is None:
            spec = get_openapi(
                title=app.title, version=app.version, description=app.description, routes=app.routes
            )
            for path, example in examples().items():
                spec["paths"][path]["post"]["requestBody"]["content"]["application/json"]["example"] = example
            for path in spec["paths"].values():
                for operation in path.values():
                    operation["responses"].pop("422", None)  # FastAPI's own shape, which we never send
                    for content in operation.get("requestBody", {}).get("content", {}).values():
                        spec["components"]["schemas"] |= content["schema"].pop("$defs", {})
            app.openapi_schema = spec
        return app.openapi_schema

    app.openapi = openapi  # type: ignore[method-assign]
