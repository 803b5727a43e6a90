"""Timings and accuracy figures, each beside its baselines. docs/performance.md says how to read them."""
