"""What outlives the process: calibrations and site offsets, each under the fingerprint of its model."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from app.decoding.scheduler import Lane
from cortexserve.errors import InputError, UnavailableError

logger = logging.getLogger(__name__)

TIMEOUT_S = 5
# A commit that begins just in time gets this long to finish.
COMMIT_S = 2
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
        self._shared = engine.name == "postgresql"
        self._author = uuid.uuid4().hex

    async def get(self, fingerprint: str, name: str) -> bytes | None:
        rows = await self._run(sql.select(self._table.c.data).filter_by(fingerprint=fingerprint, name=name))
        return rows[0] if rows else None

    async def names(self, fingerprint: str) -> list[str]:
        return sorted(await self._run(sql.select(self._table.c.name).filter_by(fingerprint=fingerprint)))

    async def put(self, fingerprint: str, name: str, data: bytes) -> None:
        insert = self._insert(fingerprint, name, data)
        upsert = insert.on_conflict_do_update(
            index_elements=["fingerprint", "name"], set_={"data": insert.excluded.data}
        )
        await self._run(upsert.returning(self._table.c.name), changed=name)

    async def add(self, fingerprint: str, name: str, data: bytes) -> bool:
        """Store it only if the name is free, even against another replica. Returns whether it was."""
        insert = self._insert(fingerprint, name, data).on_conflict_do_nothing()
        return bool(await self._run(insert.returning(self._table.c.name), changed=name))

    async def delete(self, fingerprint: str, name: str) -> bool:
        """Whether there was one."""
        statement = sql.delete(self._table).filter_by(fingerprint=fingerprint, name=name)
        return bool(await self._run(statement.returning(self._table.c.name), changed=name))

    async def changes(self) -> AsyncIterator[str | None]:
        """The names that other replicas store or delete, as they commit. None means that any may have
        changed unheard. Replicas do not share SQLite, so there it ends at once."""
        while self._shared:
            import psycopg

            _, options = self._engine.dialect.create_connect_args(self._engine.url)
            try:
                async with await psycopg.AsyncConnection.connect(autocommit=True, **options) as connection:
                    await connection.execute(f"LISTEN {self._table.name}")
                    yield None
                    async for notice in connection.notifies():
                        author, _, name = notice.payload.partition(" ")
                        if author != self._author:
                            yield name
            except psycopg.Error as error:
                logger.error("database failed", extra={"cause": _cause(error)})
                await asyncio.sleep(0.5)

    def _insert(self, fingerprint: str, name: str, data: bytes) -> Any:
        dialect: Any = postgresql if self._shared else sqlite
        return dialect.insert(self._table).values(fingerprint=fingerprint, name=name, data=data)

    async def _run(self, statement: sql.Executable, changed: str | None = None) -> list[Any]:
        """The time limit is our own, since a frozen server neither answers nor drops the connection."""
        deadline = time.monotonic() + TIMEOUT_S
        committing = False

        def transact() -> list[Any]:
            nonlocal committing
            with self._engine.begin() as connection:
                rows = list(connection.scalars(statement))
                if changed and self._shared:
                    notice = sql.func.pg_notify(self._table.name, f"{self._author} {changed}")
                    connection.execute(sql.select(notice))
                # A write that was reported as failed must not land when the server wakes up.
                if time.monotonic() > deadline:
                    raise TimeoutError
                committing = changed is not None
                return rows

        try:
            async with asyncio.timeout(TIMEOUT_S + COMMIT_S):
                return await self._lane.run(transact)
        except (SQLAlchemyError, TimeoutError) as error:
            logger.error("database failed", extra={"cause": _cause(error) or f"no answer in {TIMEOUT_S} s"})
            in_doubt = committing and (self._shared or isinstance(error, TimeoutError))
            outcome = "may or may not have been stored" if in_doubt else "had no effect"
            raise UnavailableError(
                f"The database is down or its disk is full, so this request {outcome}. Running streams go "
                "on. Mend it (the service's log has the cause), then try again.",
                "store_unavailable",
            ) from None


class Store:
    def __init__(self, url: str) -> None:
        try:
            self._engine = _connect(url)
            _migrate(self._engine)
        except ModuleNotFoundError as error:
            raise InputError(
                f"The database needs {error.name}: install cortexserve's extra 'postgres'."
            ) from None
        except CommandError:
            raise InputError(
                "Another program, or a later release of cortexserve, wrote this database. Give cortexserve "
                "a database of its own, or upgrade."
            ) from None
        except (SQLAlchemyError, OSError, ValueError) as error:
            raise UnavailableError(f"Cannot open CORTEXSERVE_DATABASE_URL: {_cause(error)}") from None
        self._lane = Lane("the database", 1 if isinstance(self._engine.pool, sql.StaticPool) else THREADS)
        self.calibrations = Shelf(self._engine, SCHEMA.tables["calibrations"], self._lane)
        self.sites = Shelf(self._engine, SCHEMA.tables["sites"], self._lane)

    def close(self) -> None:
        self._lane.close()
        self._engine.dispose()


def _connect(text: str) -> sql.Engine:
    try:
        url = sql.make_url(text)
        # An @ in the host is the end of a password, which the driver's errors would repeat.
        if "@" not in (url.host or "") and url.get_backend_name() in ("postgresql", "postgres"):
            connect = _connect_postgresql
        else:
            connect = {"sqlite": _connect_sqlite}[url.get_backend_name()]
    except (ArgumentError, ValueError, KeyError):
        raise InputError(
            "CORTEXSERVE_DATABASE_URL must be sqlite:///FILE or postgresql://USER:PASSWORD@HOST/DATABASE, "
            "with any @ in the password written as %40."
        ) from None
    return connect(url)


def _connect_postgresql(url: sql.URL) -> sql.Engine:
    defaults = {
        "connect_timeout": str(TIMEOUT_S),
        "tcp_user_timeout": str(TIMEOUT_S * 1000),
        "keepalives_idle": str(TIMEOUT_S),
        "keepalives_interval": "1",
        # The second keeps a frozen replica from holding a row that the others need.
        "options": f"-c statement_timeout={TIMEOUT_S}s -c idle_in_transaction_session_timeout={TIMEOUT_S}s "
        "-c synchronous_commit=on",
    }
    url = url.set(drivername="postgresql+psycopg", query={**defaults, **url.query})
    return sql.create_engine(url, hide_parameters=True, pool_pre_ping=True)


def _connect_sqlite(url: sql.URL) -> sql.Engine:
    if url.database in (None, "", ":memory:"):
        logger.warning("the database is in memory, so calibrations end with this process")
        shared = {"check_same_thread": False}
        return sql.create_engine(
            "sqlite://", hide_parameters=True, poolclass=sql.StaticPool, connect_args=shared
        )
    file = Path(str(url.database)).expanduser()
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o600)
    url = url.set(database=str(file))
    engine = sql.create_engine(url, hide_parameters=True, connect_args={"timeout": TIMEOUT_S})

    @sql.event.listens_for(engine, "connect")
    def survive_power_cuts(connection: Any, _: Any) -> None:
        connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA secure_delete=ON")

    return engine


def _migrate(engine: sql.Engine) -> None:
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


def _cause(error: Exception) -> str:
    return " ".join(str(getattr(error, "orig", error)).split())[:300]
