"""Reading connectomes as people have them, into the convention of `cortexserve.cohort`."""
