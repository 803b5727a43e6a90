"""Thin routes: they parse, call the service and answer."""
