"""Fitting a decoder to one day, and keeping the result."""
