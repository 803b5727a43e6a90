"""The `/abide` routes."""
