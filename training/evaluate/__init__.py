"""Scoring decoders on recordings."""
