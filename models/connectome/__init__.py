"""Connectome models and the analyses built on them."""
