"""What is stored, for which model, and what is not."""

import sqlite3
from contextlib import closing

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
        assert post_bins(client, "s", BINS).json()["other_weights"] is True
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
        wait_until(lambda: not client.get("/sessions").json()["sessions"][0]["in_memory"])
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
