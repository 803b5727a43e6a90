"""Training connectome models."""
