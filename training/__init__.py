"""Offline commands: prepare data, train, evaluate and import checkpoints."""
