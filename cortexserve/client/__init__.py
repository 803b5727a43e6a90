"""The Python client. docs/client.md describes it."""

from cortexserve.client.answers import Clusters, Embedded, Quality
from cortexserve.client.client import Client
from cortexserve.client.session import Session
from cortexserve.cohort import Files
from cortexserve.wire.decoding import CalibrationReport, Drift, FeedbackReport, HistoryEntry

__all__ = [
    "CalibrationReport",
    "Client",
    "Clusters",
    "Drift",
    "Embedded",
    "FeedbackReport",
    "Files",
    "HistoryEntry",
    "Quality",
    "Session",
]
