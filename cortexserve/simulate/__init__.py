"""Simulated data, for trying the product and for tests."""
