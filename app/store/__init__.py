"""What outlives the process: calibrations and site offsets."""
