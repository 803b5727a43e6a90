"""OpenAPI for the `/abide` routes, whose input comes as JSON, .npy or files."""

from typing import Any

from app.abide.requests import BODIES, ReadOptions, ReportOptions, SimulatedFiles
from app.http.openapi import BINARY, takes


def takes_subjects(options: type[ReadOptions]) -> dict[str, Any]:
    """A route's `openapi_extra`. Every route takes files; one that takes subjects as JSON takes .npy too."""
    extra = takes(BODIES.get(options, SimulatedFiles), npy=options in BODIES)
    file = BINARY["schema"]
    files = {"files": {"type": "array", "items": file, "minItems": 1}, "phenotype": file, "atlas_image": file}
    files |= {"exclude": file} if options is ReportOptions else {}
    form = {
        "type": "object",
        "required": ["files"],
        "properties": files | options.model_json_schema()["properties"],
    }
    extra["requestBody"]["content"]["multipart/form-data"] = {"schema": form}
    return extra
