"""Alembic migrations, which the store applies at every start."""
