"""Rendering the results of `models.connectome.analyse`, as an HTML page and TSV files."""
