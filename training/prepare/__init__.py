"""Turning labs' files into recordings and cohorts."""
