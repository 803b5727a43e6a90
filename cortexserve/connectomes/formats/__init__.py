"""Each kind of file as plain arrays, cells and names."""
