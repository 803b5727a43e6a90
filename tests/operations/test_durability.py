"""What is stored, for which model, and what is not."""

import asyncio
import sqlite3
import stat
import time
from contextlib import closing

import pytest
import sqlalchemy as sql
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from app.store import database as store
from app.store.database import SCHEMA, Store
from cortexserve.errors import CortexServeError, UnavailableError
from tests.support.decoders import tiny_checkpoint
from tests.support.processes import wait_until
from tests.support.service import in_process
from tests.support.streams import SPIKES, calibrated, decoded, is_close, offline, post_bins, refusal

BINS = SPIKES[:20]


def test_a_change_of_model_neither_uses_nor_deletes_calibrations(tmp_path):
    first, second = (tiny_checkpoint(tmp_path / str(seed), "stream", seed=seed) for seed in (0, 1))
    with in_process(tmp_path, decoder=first) as client:
        calibrated(client, "s")
        exported = client.get("/sessions/s/calibration").content
    with in_process(tmp_path, decoder=second) as client:
        assert post_bins(client, "s", BINS).json()["calibrated"] is False
        assert refusal(client.put("/sessions/s/calibration", content=exported)) == (409, "wrong_model")
        calibrated(client, "s", 1)
        assert client.delete("/sessions/s").status_code == 200
    with in_process(tmp_path, decoder=first) as client:
        assert is_close(decoded(client, "s", BINS), offline(BINS, kind="stream"))


def test_an_exported_calibration_works_elsewhere_and_keeps_its_age(tmp_path):
    with in_process(tmp_path / "here") as client:
        calibrated(client, "s", 1)
        exported, before = client.get("/sessions/s/calibration").content, client.get("/sessions/s").json()
    with in_process(tmp_path / "there") as client:
        after = client.put("/sessions/t/calibration", content=exported).json()
        assert all(after[name] == before[name] for name in ("calibrated_at", "calibration"))
    with in_process(tmp_path / "there") as client:
        assert is_close(decoded(client, "t", BINS), offline(BINS, 1))
        assert refusal(client.put("/sessions/t/calibration", content=exported[:-1])) == (422, "invalid_input")
        assert client.get("/sessions/t/calibration").content == exported


def test_an_idle_session_loses_only_its_buffer(tmp_path):
    with in_process(tmp_path, idle_s=0.05) as client:
        calibrated(client, "s")
        decoded(client, "s", BINS, 0)
        wait_until(lambda: not client.get("/sessions").json()["sessions"])
        late = post_bins(client, "s", BINS, len(BINS))
        assert refusal(late) == (409, "start_mismatch") and late.json()["expected"] == 0
        assert is_close(decoded(client, "s", BINS, 0), offline(BINS))


def test_a_damaged_row_is_never_used_and_can_be_replaced(tmp_path):
    with in_process(tmp_path) as client:
        calibrated(client, "s")
    with closing(sqlite3.connect(tmp_path / "test.db")) as database, database:
        (data,) = database.execute("SELECT data FROM calibrations").fetchone()
        middle = len(data) // 2
        database.execute("UPDATE calibrations SET data = ?", [data[:middle] + b"\1\2" + data[middle + 2 :]])
    with in_process(tmp_path) as client:
        assert "damaged" in post_bins(client, "s", BINS).json()["detail"]
        calibrated(client, "s", 1)
        assert is_close(decoded(client, "s", BINS), offline(BINS, 1))


def test_the_file_is_private_and_commits_survive_a_power_cut(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with closing(Store("sqlite:///~/new/test.db")) as opened, opened._engine.connect() as connection:
        asyncio.run(opened.sites.put("model", "site", b"offset"))
        files = list((tmp_path / "new").iterdir())
        assert len(files) == 3 and {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
        pragmas = [connection.scalar(sql.text(f"PRAGMA {name}")) for name in ("journal_mode", "synchronous")]
        assert pragmas == ["wal", 2]
        assert compare_metadata(MigrationContext.configure(connection), SCHEMA) == []


def test_a_write_reported_as_failed_never_lands_late(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "TIMEOUT_S", 0.02)
    monkeypatch.setattr(store, "COMMIT_S", 0.02)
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
