"""Format version 2: the calibrations that a session had before the one in force."""

import sqlalchemy as sql
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.create_table(
        "earlier_calibrations",
        sql.Column("fingerprint", sql.String, primary_key=True),
        sql.Column("name", sql.String, primary_key=True),
        sql.Column("number", sql.BigInteger, primary_key=True, autoincrement=False),
        sql.Column("data", sql.LargeBinary, nullable=False),
    )
