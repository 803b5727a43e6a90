"""What outlives the process: calibrations and site offsets, each under the fingerprint of its model."""

import logging
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import SQLAlchemyError

from app.scheduler import Lane
from cortexserve.errors import InputError, UnavailableError

logger = logging.getLogger(__name__)

TIMEOUT_S = 5
THREADS = 4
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


class Shelf:
    """Named blobs in one table. Each call is one transaction, off the event loop, durable when it returns."""

    def __init__(self, engine: sql.Engine, table: sql.Table, lane: Lane) -> None:
        self._engine, self._table, self._lane = engine, table, lane

    async def get(self, fingerprint: str, name: str) -> bytes | None:
        rows = await self._run(sql.select(self._table.c.data).filter_by(fingerprint=fingerprint, name=name))
        return rows[0] if rows else None

    async def names(self, fingerprint: str) -> list[str]:
        return sorted(await self._run(sql.select(self._table.c.name).filter_by(fingerprint=fingerprint)))

    async def put(self, fingerprint: str, name: str, data: bytes) -> None:
        dialect: Any = sqlite if self._engine.name == "sqlite" else postgresql
        insert = dialect.insert(self._table).values(fingerprint=fingerprint, name=name, data=data)
        upsert = insert.on_conflict_do_update(index_elements=["fingerprint", "name"], set_={"data": data})
        await self._run(upsert.returning(self._table.c.name))

    async def delete(self, fingerprint: str, name: str) -> bool:
        """Whether there was one."""
        statement = sql.delete(self._table).filter_by(fingerprint=fingerprint, name=name)
        return bool(await self._run(statement.returning(self._table.c.name)))

    async def _run(self, statement: sql.Executable) -> list[Any]:
        def transact() -> list[Any]:
            with self._engine.begin() as connection:
                return list(connection.scalars(statement))

        try:
            return await self._lane.run(transact)
        except SQLAlchemyError as error:
            logger.error("database failed", extra={"cause": _cause(error)})
            raise UnavailableError(
                "The database is down or its disk is full, so this request had no effect. Running streams go "
                "on. Mend it (the service's log has the cause), then try again.",
                "store_unavailable",
            ) from None


class Store:
    def __init__(self, url: str) -> None:
        try:
            self._engine = _connect(sql.make_url(url))
            _migrate(self._engine)
        except ModuleNotFoundError as error:
            raise InputError(
                f"The database needs {error.name}: install cortexserve's extra 'postgres'."
            ) from None
        except CommandError:
            raise InputError("A later release of cortexserve wrote this database: upgrade.") from None
        except (SQLAlchemyError, OSError, ValueError) as error:
            raise UnavailableError(f"Cannot open CORTEXSERVE_DATABASE_URL: {_cause(error)}") from None
        self._lane = Lane("the database", THREADS if self._engine.url.database else 1)
        self.calibrations = Shelf(self._engine, SCHEMA.tables["calibrations"], self._lane)
        self.sites = Shelf(self._engine, SCHEMA.tables["sites"], self._lane)

    def close(self) -> None:
        self._lane.close()
        self._engine.dispose()


def _connect(url: sql.URL) -> sql.Engine:
    if url.get_backend_name() == "postgresql":
        waits = {"connect_timeout": TIMEOUT_S, "tcp_user_timeout": TIMEOUT_S * 1000}
        options = {**waits, "options": f"-c statement_timeout={TIMEOUT_S}s", **url.query}
        return sql.create_engine(url, hide_parameters=True, pool_pre_ping=True, connect_args=options)
    if url.get_backend_name() != "sqlite":
        raise InputError("CORTEXSERVE_DATABASE_URL must start with sqlite:// or postgresql://.")
    if url.database in (None, "", ":memory:"):
        shared = {"check_same_thread": False}
        return sql.create_engine(
            "sqlite://", hide_parameters=True, poolclass=sql.StaticPool, connect_args=shared
        )
    file = Path(str(url.database))
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o600)
    engine = sql.create_engine(url, hide_parameters=True, connect_args={"timeout": TIMEOUT_S})

    @sql.event.listens_for(engine, "connect")
    def survive_power_cuts(connection: Any, _: Any) -> None:
        connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA secure_delete=ON")

    return engine


def _migrate(engine: sql.Engine) -> None:
    """Upgrade in one transaction, under a lock, since replicas start together and may be killed."""
    config = Config()
    config.set_main_option("script_location", "app:migrations")
    with engine.begin() as connection:
        lock = (
            "BEGIN IMMEDIATE"
            if engine.name == "sqlite"
            else f"SELECT pg_advisory_xact_lock({MIGRATION_LOCK})"
        )
        connection.exec_driver_sql(lock)
        config.attributes["connection"] = connection
        command.upgrade(config, "head")


def _cause(error: Exception) -> str:
    return " ".join(str(getattr(error, "orig", error)).split())[:300]
