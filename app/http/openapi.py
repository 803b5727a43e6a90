"""OpenAPI from the msgspec Structs that the routes really parse, with examples that fit the loaded models."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel

from cortexserve.wire.frames import NPY_TYPE

BINARY = {"schema": {"type": "string", "format": "binary"}}
NPY_ANSWER: dict[int | str, dict[str, Any]] = {200: {"content": {NPY_TYPE: BINARY}}}


class Error(msgspec.Struct):
    """`code` is stable; `detail` names the cause and the remedy."""

    code: str
    detail: str


def schema_of(kind: Any) -> dict[str, Any]:
    """A type's JSON schema, with the Structs inside it written out in place."""
    (schema,), components = msgspec.json.schema_components([kind], ref_template="{name}")

    def inline(node: Any) -> Any:
        if isinstance(node, dict):
            return (
                inline(components[node["$ref"]])
                if "$ref" in node
                else {k: inline(v) for k, v in node.items()}
            )
        return [inline(item) for item in node] if isinstance(node, list) else node

    return inline(schema)


def documented(answer: Any, body: Any = None, query: Any = None, npy: bool = False) -> dict[str, Any]:
    """A route's `openapi_extra`, from the types of its answer, its JSON body and its query."""

    def content(kind: Any, binary: bool) -> dict[str, Any]:
        return {"application/json": {"schema": schema_of(kind)}} | ({NPY_TYPE: BINARY} if binary else {})

    refusal = {"description": "Refused, with no change of state", "content": content(Error, False)}
    extra: dict[str, Any] = {"responses": {"4XX": refusal, "503": refusal}}
    if answer is not None:
        extra["responses"]["200"] = {"content": content(answer, npy)}
    if body is not None:
        extra["requestBody"] = {"required": True, "content": content(body, npy)}
    if query is not None:
        schema = schema_of(query)
        extra["parameters"] = [
            {"name": name, "in": "query", "required": name in schema["required"], "schema": field}
            for name, field in schema["properties"].items()
        ]
    return extra


def takes(model: type[BaseModel], npy: bool = False) -> dict[str, Any]:
    """The `openapi_extra` of a route that leaves the parsing of its body to a worker."""
    schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
    content = {"application/json": {"schema": schema}} | ({NPY_TYPE: BINARY} if npy else {})
    return {"requestBody": {"required": True, "content": content}}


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
