"""The analysis of a whole cohort: its steps, what they find, and that as tables."""
