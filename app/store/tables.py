"""The tables, and bringing a database up to them."""

import sqlalchemy as sql
from alembic import command
from alembic.config import Config

MIGRATION_LOCK = 0x636F7274

SCHEMA = sql.MetaData()
for _name in ("calibrations", "sites"):
    sql.Table(
        _name,
        SCHEMA,
        sql.Column("fingerprint", sql.String, primary_key=True),
        sql.Column("name", sql.String, primary_key=True),
        sql.Column("data", sql.LargeBinary, nullable=False),
    )
sql.Table(
    "earlier_calibrations",
    SCHEMA,
    sql.Column("fingerprint", sql.String, primary_key=True),
    sql.Column("name", sql.String, primary_key=True),
    sql.Column("number", sql.BigInteger, primary_key=True, autoincrement=False),
    sql.Column("data", sql.LargeBinary, nullable=False),
)


def migrate(engine: sql.Engine) -> None:
    """Upgrade in one transaction, under a lock, since replicas start together and may be killed."""
    config = Config()
    config.set_main_option("script_location", "app.store:migrations")
    with engine.begin() as connection:
        lock = (
            "BEGIN IMMEDIATE"
            if engine.name == "sqlite"
            else f"SELECT pg_advisory_xact_lock({MIGRATION_LOCK})"
        )
        connection.exec_driver_sql(lock)
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
