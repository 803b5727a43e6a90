"""The Python client. docs/client.md describes it."""

from cortexserve.client.answers import CalibrationReport, Clusters, Drift, Embedded, Files, Quality
from cortexserve.client.client import Client
from cortexserve.client.session import Session

__all__ = ["CalibrationReport", "Client", "Clusters", "Drift", "Embedded", "Files", "Quality", "Session"]
