"""A shelf that keeps each name's earlier blobs, so that a change can be undone."""

import sqlalchemy as sql

from app.store.shelf import Shelf
from app.store.tables import EARLIER_CALIBRATIONS as EARLIER
from cortexserve.wire.limits import HISTORY


class VersionedShelf(Shelf):
    """The blobs that were pushed aside are numbered in EARLIER. A name keeps HISTORY blobs in all."""

    async def push(self, fingerprint: str, name: str, data: bytes) -> None:
        """`put`, and keep the blob that was there."""
        key = {"fingerprint": fingerprint, "name": name}
        present = sql.select(self._table, _last_number(key) + 1).filter_by(**key)
        keep = sql.insert(EARLIER).from_select([*key, "data", "number"], present)
        trim = sql.delete(EARLIER).filter_by(**key).where(EARLIER.c.number <= _last_number(key) - HISTORY + 1)
        await self._write(name, keep, trim, self._upsert(fingerprint, name, data))

    async def pop(self, fingerprint: str, name: str) -> bool:
        """Put the last blob that was pushed aside back, if there is one."""
        key = {"fingerprint": fingerprint, "name": name}
        last = key | {"number": _last_number(key)}
        data = sql.select(EARLIER.c.data).filter_by(**last).scalar_subquery()
        restore = sql.update(self._table).filter_by(**key).where(data.is_not(None)).values(data=data)
        return await self._write(name, restore, sql.delete(EARLIER).filter_by(**last))

    async def earlier(self, fingerprint: str, name: str) -> list[bytes]:
        """Newest first."""
        blobs = sql.select(EARLIER.c.data).filter_by(fingerprint=fingerprint, name=name)
        return await self._read(blobs.order_by(EARLIER.c.number.desc()))

    async def delete(self, fingerprint: str, name: str) -> bool:
        key = {"fingerprint": fingerprint, "name": name}
        return await self._write(name, *(table.delete().filter_by(**key) for table in (EARLIER, self._table)))


def _last_number(key: dict[str, str]) -> sql.ScalarSelect[int]:
    last = sql.func.coalesce(sql.func.max(EARLIER.c.number), 0)
    return sql.select(last).filter_by(**key).correlate(None).scalar_subquery()
