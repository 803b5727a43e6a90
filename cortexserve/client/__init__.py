"""The Python client. docs/client.md describes it."""

from cortexserve.client.answers import CalibrationReport, Drift
from cortexserve.client.client import Client
from cortexserve.client.session import Session

__all__ = ["CalibrationReport", "Client", "Drift", "Session"]
