"""Serving the decoders: routes, sessions in memory, and when their bins run."""
