"""The tables, and bringing a database up to them."""

import sqlalchemy as sql
from alembic import command
from alembic.config import Config

MIGRATION_LOCK = 0x636F7274

SCHEMA = sql.MetaData()


def _blobs(name: str, *further_keys: sql.Column) -> sql.Table:
    keys = (sql.Column(key, sql.String, primary_key=True) for key in ("fingerprint", "name"))
    return sql.Table(name, SCHEMA, *keys, *further_keys, sql.Column("data", sql.LargeBinary, nullable=False))


CALIBRATIONS, SITES = _blobs("calibrations"), _blobs("sites")
EARLIER_CALIBRATIONS = _blobs("earlier_calibrations", sql.Column("number", sql.BigInteger, primary_key=True))


def migrate(engine: sql.Engine) -> None:
    """Upgrade in one transaction, under a lock, since replicas start together and may be killed."""
    config = Config()
    config.set_main_option("script_location", "app.store:migrations")
    with engine.begin() as connection:
        if engine.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({MIGRATION_LOCK})")
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
