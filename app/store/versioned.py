"""A shelf that keeps each name's earlier blobs, so that a change can be undone."""

from concurrent.futures import Executor

import sqlalchemy as sql

from app.store.shelf import Shelf


class VersionedShelf(Shelf):
    """The blobs that were pushed aside are in the table `earlier`, up to `depth` for each name."""

    def __init__(
        self, engine: sql.Engine, table: sql.Table, earlier: sql.Table, depth: int, threads: Executor
    ) -> None:
        super().__init__(engine, table, threads)
        self._earlier, self._depth = earlier, depth

    async def push(self, fingerprint: str, name: str, data: bytes) -> None:
        """`put`, and keep the blob that was there."""
        key, earlier = {"fingerprint": fingerprint, "name": name}, self._earlier

        def push(connection: sql.Connection) -> bool:
            if (old := self._lock(connection, key)) is not None:
                number = 1 + (
                    connection.scalar(sql.select(sql.func.max(earlier.c.number)).filter_by(**key)) or 0
                )
                connection.execute(sql.insert(earlier).values(number=number, data=old, **key))
                connection.execute(
                    sql.delete(earlier).filter_by(**key).where(earlier.c.number <= number - self._depth)
                )
            return self._changes_rows(self._upsert(fingerprint, name, data), connection)

        await self._write(push, name)

    async def pop(self, fingerprint: str, name: str) -> bool:
        """Put the last blob that was pushed aside back, if there is one."""
        key = {"fingerprint": fingerprint, "name": name}

        def pop(connection: sql.Connection) -> bool:
            self._lock(connection, key)
            if (last := connection.execute(self._newest_first(key).limit(1)).first()) is None:
                return False
            connection.execute(sql.delete(self._earlier).filter_by(number=last.number, **key))
            return self._changes_rows(self._upsert(fingerprint, name, last.data), connection)

        return await self._write(pop, name)

    async def earlier(self, fingerprint: str, name: str) -> list[bytes]:
        """Newest first."""
        return await self._read(self._newest_first({"fingerprint": fingerprint, "name": name}))

    async def delete(self, fingerprint: str, name: str) -> bool:
        def delete(connection: sql.Connection) -> bool:
            key = {"fingerprint": fingerprint, "name": name}
            found = self._changes_rows(sql.delete(self._table).filter_by(**key), connection)
            connection.execute(sql.delete(self._earlier).filter_by(**key))
            return found

        return await self._write(delete, name)

    def _newest_first(self, key: dict[str, str]) -> sql.Select:
        columns = self._earlier.c
        return sql.select(columns.data, columns.number).filter_by(**key).order_by(columns.number.desc())

    def _lock(self, connection: sql.Connection, key: dict[str, str]) -> bytes | None:
        """The present blob, which no other replica can change until this transaction ends."""
        return connection.scalar(sql.select(self._table.c.data).filter_by(**key).with_for_update())
