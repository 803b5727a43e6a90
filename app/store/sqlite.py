"""SQLite, for one replica."""

import logging
import sqlite3
from pathlib import Path

import sqlalchemy as sql

logger = logging.getLogger(__name__)


def connect(url: sql.URL, timeout_s: int) -> sql.Engine:
    if url.database in (None, "", ":memory:"):
        logger.warning("the database is in memory, so calibrations end with this process")
        shared = {"check_same_thread": False}
        return sql.create_engine(
            "sqlite://", hide_parameters=True, poolclass=sql.StaticPool, connect_args=shared
        )
    file = Path(str(url.database)).expanduser().absolute()
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o600)

    def open_file() -> sqlite3.Connection:
        connection = sqlite3.connect(f"{file.as_uri()}?mode=rw", timeout_s, uri=True)
        connection.executescript("PRAGMA synchronous=EXTRA; PRAGMA secure_delete=ON")
        return connection

    # Each transaction opens the file by its name. A connection that was kept would go on committing to a
    # file that has been removed or replaced.
    engine = sql.create_engine("sqlite://", creator=open_file, poolclass=sql.NullPool, hide_parameters=True)
    with engine.connect() as connection:
        # This journal goes with each commit, whereas a write-ahead log keeps copies of deleted rows.
        connection.exec_driver_sql("PRAGMA journal_mode=DELETE")
    return engine
