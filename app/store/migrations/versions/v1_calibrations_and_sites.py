"""Format version 1: calibrations and site offsets."""

import sqlalchemy as sql
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    for table in ("calibrations", "sites"):
        op.create_table(
            table,
            sql.Column("fingerprint", sql.String, primary_key=True),
            sql.Column("name", sql.String, primary_key=True),
            sql.Column("data", sql.LargeBinary, nullable=False),
        )
