import asyncio
import os
import re
import shutil
import sqlite3
import stat
import subprocess
import sys
import time
from contextlib import closing

import pytest
import sqlalchemy as sql
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from app.store import shelf
from app.store.database import Store
from app.store.tables import SCHEMA
from cortexserve.errors import CortexServeError, UnavailableError
from tests.support.processes import wait_until
from tests.support.service import ROOT

# What SQLite learnt after 3.31, which Ubuntu 20.04 has.
TOO_NEW = r"\b(RETURNING|DROP COLUMN|STRICT|MATERIALIZED|(RIGHT|FULL).* JOIN|IIF|sqlite_schema)\b|->"


def opened_at(file):
    return closing(Store(f"sqlite:///{file}"))


def on_disk(folder):
    return b"".join(file.read_bytes() for file in folder.iterdir())


def check_every_operation(store):
    async def operate(table):
        assert [await table.add("model", "a", data) for data in (b"1", b"2")] == [True, False]
        assert await table.get("model", "a") == b"1"
        for name in "ba":
            await table.put("model", name, b"3")
        assert (await table.get("model", "a"), await table.get("other", "a")) == (b"3", None)
        assert await table.names("model") == ["a", "b"]
        assert [await table.delete(model, "a") for model in ("other", "model", "model")] == [
            False,
            True,
            False,
        ]
        assert await table.names("model") == ["b"]

    for table in (store.calibrations, store.sites):
        asyncio.run(operate(table))


def test_no_statement_needs_a_recent_sqlite(tmp_path):
    statements = []

    def record(connection, cursor, statement, *_):
        statements.append(statement)

    sql.event.listen(sql.Engine, "before_cursor_execute", record)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sqlite3.dbapi2, "sqlite_version_info", (3, 31, 1))  # SQLAlchemy goes by this.
            with opened_at(tmp_path / "my données #1.db") as store:
                check_every_operation(store)
    finally:
        sql.event.remove(sql.Engine, "before_cursor_execute", record)
    assert {"CREATE", "INSERT", "SELECT", "DELETE"} <= {statement.split()[0] for statement in statements}
    assert [statement for statement in statements if re.search(TOO_NEW, statement, re.I)] == []


def test_the_store_works_on_an_old_sqlite_itself(tmp_path):
    if not (libraries := os.environ.get("CORTEXSERVE_TEST_SQLITE")):
        pytest.skip("set CORTEXSERVE_TEST_SQLITE to a folder with libsqlite3.so.0 of 3.31 or earlier")
    # Lazy binding lets Python's module load, though it names functions that an old library lacks.
    program = (
        "import os, sys; sys.setdlopenflags(os.RTLD_LAZY); import sqlite3, pytest; "
        "assert sqlite3.sqlite_version_info < (3, 32); sys.exit(pytest.main(sys.argv[1:]))"
    )
    tests = [
        __file__,
        "tests/app/operations/test_format_1.py",
        "-k",
        "not old_sqlite",
        f"--basetemp={tmp_path}",
    ]
    environment = os.environ | {"LD_LIBRARY_PATH": libraries}
    subprocess.run([sys.executable, "-c", program, *tests], cwd=ROOT, env=environment, check=True)


@pytest.mark.parametrize("copies", [1, 5000])
def test_what_is_deleted_or_replaced_is_gone_from_every_file_at_once(tmp_path, copies):
    with opened_at(tmp_path / "test.db") as store, closing(sqlite3.connect(tmp_path / "test.db")) as browser:
        asyncio.run(store.calibrations.put("model", "s", b"first secret" * copies))
        assert browser.execute("SELECT name FROM calibrations").fetchall() == [("s",)]
        asyncio.run(store.calibrations.put("model", "s", b"other secret" * copies))
        assert b"first secret" not in on_disk(tmp_path) and b"other secret" in on_disk(tmp_path)
        asyncio.run(store.calibrations.delete("model", "s"))
        assert b"secret" not in on_disk(tmp_path)


def test_a_write_ahead_log_that_a_kill_left_is_taken_in_and_removed(tmp_path):
    Store(f"sqlite:///{tmp_path}/running/test.db").close()
    with closing(sqlite3.connect(tmp_path / "running/test.db")) as running:
        running.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA secure_delete=ON;"
            "INSERT INTO sites VALUES ('model', 'kept', x'01'), ('model', 'secret', x'02');"
            "DELETE FROM sites WHERE name = 'secret'"
        )
        killed = shutil.copytree(tmp_path / "running", tmp_path / "killed")
    assert b"secret" in on_disk(killed)
    with opened_at(killed / "test.db") as store:
        assert asyncio.run(store.sites.names("model")) == ["kept"]
        assert b"secret" not in on_disk(killed)


def test_without_its_file_nothing_is_acknowledged_until_it_is_back(tmp_path):
    file = tmp_path / "test.db"
    with opened_at(file) as store:
        asyncio.run(store.calibrations.put("model", "before", b"1"))
        file.rename(tmp_path / "moved")
        with pytest.raises(UnavailableError, match="had no effect"):
            asyncio.run(store.calibrations.put("model", "meanwhile", b"2"))
        assert not file.exists()
        (tmp_path / "moved").rename(file)
        asyncio.run(store.calibrations.put("model", "after", b"3"))
    with opened_at(file) as store:
        assert asyncio.run(store.calibrations.names("model")) == ["after", "before"]


@pytest.mark.parametrize("restore", [os.replace, shutil.copyfile])
def test_a_backup_put_in_its_place_gets_what_is_acknowledged_next(tmp_path, restore):
    file = tmp_path / "test.db"
    with opened_at(file) as store:
        asyncio.run(store.calibrations.put("model", "backed up", b"1" * 9000))
        shutil.copyfile(file, tmp_path / "backup")
        asyncio.run(store.calibrations.put("model", "discarded", b"2" * 9000))
        restore(tmp_path / "backup", file)
        asyncio.run(store.calibrations.put("model", "after", b"3"))
    with opened_at(file) as store:
        assert asyncio.run(store.calibrations.names("model")) == ["after", "backed up"]


def test_readers_and_writers_at_once_all_get_their_turn(tmp_path):
    async def session(table, name):
        for number in range(5):
            await table.put("model", name, bytes([number]) * 9000)
            assert await table.get("model", name) == bytes([number]) * 9000

    async def sessions(table):
        await asyncio.gather(*(session(table, name) for name in "abcdefgh"))

    with opened_at(tmp_path / "test.db") as store:
        asyncio.run(sessions(store.calibrations))


def test_pushes_at_once_all_enter_the_history(tmp_path):
    blobs = [bytes([number]) for number in range(8)]

    async def history(table):
        await asyncio.gather(*(table.push("model", "s", blob) for blob in blobs))
        return [await table.get("model", "s"), *await table.earlier("model", "s")]

    with opened_at(tmp_path / "test.db") as store:
        assert sorted(asyncio.run(history(store.calibrations))) == blobs


@pytest.mark.posix
def test_the_file_is_private_and_commits_survive_a_power_cut(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with closing(Store("sqlite:///~/new/test.db")) as opened, opened._engine.connect() as connection:
        asyncio.run(opened.sites.put("model", "site", b"offset"))
        files = list((tmp_path / "new").iterdir())
        assert len(files) == 1 and {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
        pragmas = [connection.scalar(sql.text(f"PRAGMA {name}")) for name in ("journal_mode", "synchronous")]
        assert pragmas == ["delete", 3]
        assert compare_metadata(MigrationContext.configure(connection), SCHEMA) == []


def test_a_write_reported_as_failed_never_lands_late(tmp_path, monkeypatch):
    monkeypatch.setattr(shelf, "TIMEOUT_S", 0.02)
    monkeypatch.setattr(shelf, "COMMIT_S", 0.02)
    ended = []
    with closing(Store(f"sqlite:///{tmp_path}/test.db")) as opened:
        sql.event.listen(opened._engine, "begin", lambda _: time.sleep(0.1), once=True)
        sql.event.listen(opened._engine, "checkin", lambda *_: ended.append(True))
        with pytest.raises(UnavailableError, match="had no effect"):
            asyncio.run(opened.calibrations.put("model", "s", b"late"))
        wait_until(lambda: ended)
        monkeypatch.undo()
        assert asyncio.run(opened.calibrations.names("model")) == []


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("calibrations.db", "must be sqlite:///FILE"),
        ("mysql://me:hunter2@127.0.0.1/db", "must be sqlite:///FILE"),
        ("postgresql://me:a@hunter2@127.0.0.1/db", "%40"),
        ("postgresql://me:hunter2/db", "must be sqlite:///FILE"),
        ("sqlite:///{folder}/notes.txt", "not a database"),
        ("sqlite:///{folder}/notes.txt/test.db", "Cannot open"),
    ],
)
def test_a_database_that_cannot_be_used_stops_the_start(tmp_path, url, message):
    (tmp_path / "notes.txt").write_text("Keep me. " * 100)
    with pytest.raises(CortexServeError, match=message) as error:
        Store(url.format(folder=tmp_path))
    assert "hunter2" not in error.value.detail and (tmp_path / "notes.txt").read_text() == "Keep me. " * 100


def test_a_later_releases_database_is_left_alone(tmp_path):
    Store(url := f"sqlite:///{tmp_path}/test.db").close()
    with closing(sqlite3.connect(tmp_path / "test.db")) as database:
        database.executescript("UPDATE alembic_version SET version_num = 'later'")
        with pytest.raises(CortexServeError, match="later release"):
            Store(url)
        assert database.execute("SELECT * FROM alembic_version").fetchall() == [("later",)]
