"""Connectome models, and the analyses that run on them. docs/connectomes.md describes them."""

from typing import Any

from models.connectome.analysis.results import Results
from models.connectome.analysis.steps import analyse
from models.connectome.base import ConnectomeModel
from models.connectome.clusters import find_clusters
from models.connectome.loading import load_connectome_model
from models.connectome.qc import assess
from models.connectome.sites import estimate_site
from models.connectome.target import Target

__all__ = [
    "ConnectomeModel",
    "Results",
    "Tangent",
    "Target",
    "analyse",
    "assess",
    "estimate_site",
    "find_clusters",
    "load_connectome_model",
]


def __getattr__(name: str) -> Any:
    if name != "Tangent":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from models.connectome.tangent.transformer import Tangent  # scikit-learn takes a second to import.

    return Tangent
