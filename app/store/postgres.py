"""PostgreSQL, which replicas share, and through which they hear of each other's writes."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import sqlalchemy as sql

PAUSE_S = 0.5


def connect(url: sql.URL, timeout_s: int) -> sql.Engine:
    defaults = {
        "connect_timeout": str(timeout_s),
        "tcp_user_timeout": str(timeout_s * 1000),
        "keepalives_idle": str(timeout_s),
        "keepalives_interval": "1",
        # The second keeps a frozen replica from holding a row that the others need.
        "options": f"-c statement_timeout={timeout_s}s -c idle_in_transaction_session_timeout={timeout_s}s "
        "-c synchronous_commit=on",
    }
    url = url.set(drivername="postgresql+psycopg", query={**defaults, **url.query})
    return sql.create_engine(url, hide_parameters=True, pool_pre_ping=True)


async def notices(
    engine: sql.Engine, channel: str, on_error: Callable[[Exception], None]
) -> AsyncIterator[str | None]:
    """Each notice on a channel, and None whenever listening begins, since some may have been missed.

    A thread listens, because psycopg's async connection refuses the event loop of Windows.
    """
    import psycopg

    loop, stopped = asyncio.get_running_loop(), threading.Event()
    heard: asyncio.Queue[str | None] = asyncio.Queue()
    _, options = engine.dialect.create_connect_args(engine.url)

    def tell(payload: str | None) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(heard.put_nowait, payload)

    def listen() -> None:
        while not stopped.is_set():
            try:
                with psycopg.connect(autocommit=True, **options) as connection:
                    connection.execute(f"LISTEN {channel}")
                    tell(None)
                    while not stopped.is_set():
                        for notice in connection.notifies(timeout=PAUSE_S):
                            tell(notice.payload)
            except psycopg.Error as error:
                on_error(error)
                stopped.wait(PAUSE_S)

    threading.Thread(target=listen, name=f"changes of {channel}", daemon=True).start()
    try:
        while True:
            yield await heard.get()
    finally:
        stopped.set()
