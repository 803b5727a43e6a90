"""OpenAPI for the `/abide` routes, whose input comes as JSON, .npy or files."""

from typing import Any

import numpy as np

from app.abide.requests import BODIES, ReadOptions, ReportOptions
from app.http.openapi import BINARY, takes
from cortexserve.simulate.cohorts import simulate_cohort
from models.connectome.sites import FEWEST_SUBJECTS


def takes_subjects(options: type[ReadOptions]) -> dict[str, Any]:
    """A route's `openapi_extra`. Every route takes files; one that has a JSON body takes .npy too."""
    extra = takes(BODIES[options], npy=True) if options in BODIES else {}
    file = BINARY["schema"]
    files = {"files": {"type": "array", "items": file, "minItems": 1}, "phenotype": file, "atlas_image": file}
    files |= {"exclude": file} if options is ReportOptions else {}
    form = {
        "type": "object",
        "required": ["files"],
        "properties": files | options.model_json_schema()["properties"],
    }
    body = extra.setdefault("requestBody", {"required": True, "content": {}})
    body["content"]["multipart/form-data"] = {"schema": form}
    return extra


def examples(parcels: int) -> dict[str, Any]:
    """Simulated bodies, as short as each route allows."""
    cohort = simulate_cohort(FEWEST_SUBJECTS, sites=1, parcels=parcels)
    vectors = cohort.vectors.astype(float).round(2).tolist()
    one = {"ids": cohort.ids[:1], "vectors": vectors[:1]}
    groups = np.random.default_rng(0).normal(size=(40, 2)) + 8 * (np.arange(40) % 2)[:, None]
    return {
        **dict.fromkeys(("/abide/embed", "/abide/qc", "/abide/explain"), one),
        "/abide/cluster": {"embeddings": groups.round(2).tolist()},
        "/abide/sites": {"site": "example", "replace": True, "vectors": vectors},
    }
