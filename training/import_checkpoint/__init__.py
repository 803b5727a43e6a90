"""Converting other tools' checkpoints."""
