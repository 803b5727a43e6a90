"""What users' own scripts import: the client, wire formats, file readers and simulators. No torch."""

__version__ = "0.1.0"
