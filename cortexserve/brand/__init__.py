"""A bridge for BRAND rigs, which pass their data through Redis streams."""
