"""OpenAPI for the `/abide` routes, whose input comes as JSON, .npy or files."""

from typing import Any

import numpy as np

from app.abide.requests import JSON_ONLY, Options, Subjects
from app.http.openapi import BINARY, documented, schema_of
from cortexserve.atlas import Atlas
from cortexserve.simulate.cohorts import simulate_cohort
from cortexserve.wire.frames import NPY_TYPE
from models.connectome.sites import FEWEST_SUBJECTS


def documented_input(answer: Any, kind: type[Options], npy_answer: bool = False) -> dict[str, Any]:
    """A route's `openapi_extra`. Every route takes files; one that takes `Subjects` also JSON and .npy."""
    extra, schema, file = documented(answer, npy=npy_answer), schema_of(kind), BINARY["schema"]
    options = {name: field for name, field in schema["properties"].items() if name not in JSON_ONLY}
    files = {"files": {"type": "array", "items": file, "minItems": 1}, "phenotype": file, "atlas_image": file}
    form = {"type": "object", "required": ["files"], "properties": files | options}
    content = {"multipart/form-data": {"schema": form}}
    if issubclass(kind, Subjects):
        content = {"application/json": {"schema": schema}, NPY_TYPE: BINARY, **content}
        extra["parameters"] = [
            {"name": name, "in": "query", "schema": {k: v for k, v in field.items() if k != "default"}}
            for name, field in options.items()
        ]
    return extra | {"requestBody": {"required": True, "content": content}}


def examples(atlas: Atlas) -> dict[str, Any]:
    """Simulated bodies, as short as each route allows."""
    cohort = simulate_cohort(FEWEST_SUBJECTS, sites=1, parcels=atlas.n_parcels)
    vectors = cohort.vectors.astype(float).round(2).tolist()
    one = {"ids": cohort.ids[:1], "vectors": vectors[:1]}
    groups = np.random.default_rng(0).normal(size=(40, 2)) + 8 * (np.arange(40) % 2)[:, None]
    return {
        **dict.fromkeys(("/abide/embed", "/abide/qc", "/abide/explain"), one),
        "/abide/cluster": {"embeddings": groups.round(2).tolist()},
        "/abide/sites": {"site": "example", "replace": True, "vectors": vectors},
    }
