"""The `/abide` routes, and the worker processes that serve them."""
