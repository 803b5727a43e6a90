"""Models, calibration and checkpoints, with no web or database code."""
