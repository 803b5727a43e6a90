"""Connectome models, and the analyses that run on them. docs/connectomes.md describes them."""

from models.connectome.analysis.results import Results
from models.connectome.analysis.steps import analyse
from models.connectome.base import ConnectomeModel
from models.connectome.clusters import find_clusters
from models.connectome.loading import load_connectome_model
from models.connectome.qc import assess
from models.connectome.sites import estimate_site

__all__ = [
    "ConnectomeModel",
    "Results",
    "analyse",
    "assess",
    "estimate_site",
    "find_clusters",
    "load_connectome_model",
]
