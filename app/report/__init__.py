"""A cohort from its files to tables and an HTML report, for `cortexserve cohort` and `/abide/report`."""
