"""Decoding EMG from spikes with no server: `Session(load_decoder("runs/stream"))`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from models.emg.decoders.loading import load_decoder
    from models.emg.session import Session

__all__ = ["Session", "load_decoder"]
_HOMES = {"Session": "models.emg.session", "load_decoder": "models.emg.decoders.loading"}


def __getattr__(name: str) -> Any:
    """They load on first use, so that scoring a replay does not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
