"""What outlives the process: calibrations and site offsets, each under the fingerprint of its model."""

from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sql
from alembic.util import CommandError
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from app.store import postgres, sqlite
from app.store.shelf import TIMEOUT_S, Shelf, cause
from app.store.tables import CALIBRATIONS, SITES, migrate
from app.store.versioned import VersionedShelf
from cortexserve.errors import InputError, UnavailableError

THREADS = 4


class Store:
    def __init__(self, url: str) -> None:
        try:
            self._engine = _connect(url)
            migrate(self._engine)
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
            raise UnavailableError(f"Cannot open CORTEXSERVE_DATABASE_URL: {cause(error)}") from None
        self._threads = ThreadPoolExecutor(1 if isinstance(self._engine.pool, sql.StaticPool) else THREADS)
        self.calibrations = VersionedShelf(self._engine, CALIBRATIONS, self._threads)
        self.sites = Shelf(self._engine, SITES, self._threads)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._engine.dispose()


def _connect(text: str) -> sql.Engine:
    try:
        url = sql.make_url(text)
        # An @ in the host is the end of a password, which the driver's errors would repeat.
        if "@" not in (url.host or "") and url.get_backend_name() in ("postgresql", "postgres"):
            connect = postgres.connect
        else:
            connect = {"sqlite": sqlite.connect}[url.get_backend_name()]
    except (ArgumentError, ValueError, KeyError):
        raise InputError(
            "CORTEXSERVE_DATABASE_URL must be sqlite:///FILE or postgresql://USER:PASSWORD@HOST/DATABASE, "
            "with any @ in the password written as %40."
        ) from None
    return connect(url, TIMEOUT_S)
