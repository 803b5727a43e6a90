"""Data, objectives and recipes for training decoders."""
