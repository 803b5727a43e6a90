"""Reading and writing one table, within a time limit."""

import asyncio
import logging
import time
import uuid
import zlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import SQLAlchemyError

from app.store.postgres import notices
from cortexserve.errors import UnavailableError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

TIMEOUT_S = 5
# A commit that begins just in time gets this long to finish.
COMMIT_S = 2


class Shelf:
    """Named blobs in one table. Each call is one transaction, off the event loop, durable when it returns."""

    def __init__(self, engine: sql.Engine, table: sql.Table, threads: Executor) -> None:
        self._engine, self._table, self._threads = engine, table, threads
        self._shared = engine.name == "postgresql"
        self._author = uuid.uuid4().hex

    async def get(self, fingerprint: str, name: str) -> bytes | None:
        rows = await self._read(sql.select(self._table.c.data).filter_by(fingerprint=fingerprint, name=name))
        return rows[0] if rows else None

    async def names(self, fingerprint: str) -> list[str]:
        return sorted(await self._read(sql.select(self._table.c.name).filter_by(fingerprint=fingerprint)))

    async def fingerprints(self, name: str) -> list[str]:
        return await self._read(sql.select(self._table.c.fingerprint).filter_by(name=name))

    async def put(self, fingerprint: str, name: str, data: bytes) -> None:
        await self._write(name, self._upsert(fingerprint, name, data))

    async def add(self, fingerprint: str, name: str, data: bytes) -> bool:
        """Store it only if the name is free, even against another replica. Returns whether it was."""
        return await self._write(name, self._insert(fingerprint, name, data).on_conflict_do_nothing())

    async def delete(self, fingerprint: str, name: str) -> bool:
        """Whether there was one."""
        return await self._write(name, sql.delete(self._table).filter_by(fingerprint=fingerprint, name=name))

    async def changes(self) -> AsyncIterator[str | None]:
        """The names that other replicas store or delete, as they commit. None means that any may have
        changed unheard. Replicas do not share SQLite, so there it ends at once."""
        if not self._shared:
            return
        async for notice in notices(self._engine, self._table.name, _log_failure):
            if notice is None:
                yield None
            elif not notice.startswith(self._author):
                yield notice.partition(" ")[2]

    def _insert(self, fingerprint: str, name: str, data: bytes) -> Any:
        dialect: Any = postgresql if self._shared else sqlite
        return dialect.insert(self._table).values(fingerprint=fingerprint, name=name, data=data)

    def _upsert(self, fingerprint: str, name: str, data: bytes) -> Any:
        insert = self._insert(fingerprint, name, data)
        return insert.on_conflict_do_update(
            index_elements=self._table.primary_key, set_={"data": insert.excluded.data}
        )

    async def _read(self, statement: sql.Executable) -> list[Any]:
        return await self._run(lambda connection: list(connection.scalars(statement)))

    async def _write(self, name: str, *statements: sql.Executable) -> bool:
        """Whether the last statement changed any row. They are counted, since RETURNING needs SQLite 3.35."""

        def write(connection: sql.Connection) -> bool:
            if self._shared:
                # Replicas take turns at a name, and hear of the change once it commits.
                turn = sql.func.pg_advisory_xact_lock(zlib.crc32(name.encode()))
                notice = sql.func.pg_notify(self._table.name, f"{self._author} {name}")
                connection.execute(sql.select(turn, notice))
            for statement in statements:
                result = connection.execute(statement, execution_options={"preserve_rowcount": True})
            return result.rowcount > 0

        return await self._run(write, writes=True)

    async def _run(self, work: Callable[[sql.Connection], Result], writes: bool = False) -> Result:
        """The time limit is our own, since a frozen server neither answers nor drops the connection."""
        deadline = time.monotonic() + TIMEOUT_S
        committing = False

        def transact() -> Result:
            nonlocal committing
            with self._engine.begin() as connection:
                result = work(connection)
                # A write that was reported as failed must not land when the server wakes up.
                if time.monotonic() > deadline:
                    raise TimeoutError
                committing = writes
                return result

        try:
            async with asyncio.timeout(TIMEOUT_S + COMMIT_S):
                return await asyncio.get_running_loop().run_in_executor(self._threads, transact)
        except (SQLAlchemyError, TimeoutError) as error:
            _log_failure(error)
            in_doubt = committing and (self._shared or isinstance(error, TimeoutError))
            outcome = "may or may not have been stored" if in_doubt else "had no effect"
            raise UnavailableError(
                f"The database is down or gone, or its disk is full, so this request {outcome}. Running "
                "sessions go on. Mend it (the service's log has the cause), then try again.",
                "store_unavailable",
            ) from None


def _log_failure(error: Exception) -> None:
    logger.error("database failed", extra={"cause": cause(error) or f"no answer in {TIMEOUT_S} s"})


def cause(error: Exception) -> str:
    return " ".join(str(getattr(error, "orig", error)).split())[:300]
