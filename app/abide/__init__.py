"""Serving the connectome model."""
