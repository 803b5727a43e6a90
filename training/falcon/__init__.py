"""FALCON M1 submissions."""

from typing import Any


def __getattr__(name: str) -> Any:
    """Offer the decoder here, without loading torch and falcon_challenge for --help."""
    if name != "CortexFMFalconDecoder":
        raise AttributeError(name)
    from training.falcon.decoder import CortexFMFalconDecoder

    return CortexFMFalconDecoder
