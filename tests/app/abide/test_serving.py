"""What the worker processes must not change: the weights, short calls' turns and the temporary folder."""

import asyncio
import shutil
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from app.abide import jobs
from app.abide.folders import PREFIX, remove_abandoned_uploads, upload_folder
from cortexserve.errors import CheckpointError
from cortexserve.wire.frames import pack_npy
from tests.support.abide import answer, post, upload
from tests.support.service import in_process


def test_a_replacement_worker_serves_the_weights_of_the_start(tmp_path, checkpoint, unseen):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    with in_process(tmp_path, connectome=str(folder)) as client:
        before = answer(post(client, "embed", vectors=unseen.vectors[:2]))
        for path in folder.iterdir():
            path.write_bytes(b"overwritten")
        process = client.app.state.service.connectomes.workers._all[0]._process
        process.kill()
        process.join()
        assert answer(post(client, "embed", vectors=unseen.vectors[:2])) == before


def test_a_checkpoint_that_a_worker_cannot_build_stops_the_start(tmp_path, checkpoint):
    config = shutil.copytree(checkpoint, tmp_path / "model") / "config.json"
    config.write_text(config.read_text().replace('"parcels": 100', '"parcels": 50'))
    with (
        pytest.raises(CheckpointError, match="Cannot build"),
        in_process(tmp_path, connectome=str(config.parent)),
    ):
        pass


def test_short_calls_go_on_while_reports_wait(built_in, unseen, monkeypatch):
    workers, release, began = built_in.app.state.service.connectomes.workers, threading.Event(), []
    run = workers.run

    async def holding_reports(job, work, *arguments):
        if work is jobs.report:
            began.append(work)
            await asyncio.to_thread(release.wait, 60)
        return await run(job, work, *arguments)

    monkeypatch.setattr(workers, "run", holding_reports)
    with ThreadPoolExecutor(3) as threads:
        reports = [threads.submit(upload, built_in, "report", {"a.npy": b"junk"}) for _ in range(3)]
        while built_in.app.state.service.connectomes._reports_open < 3 or not began:
            time.sleep(0.01)
        extra = upload(built_in, "report", {"a.npy": b"junk"})
        short = upload(built_in, "embed", {"a.npy": pack_npy(unseen.vectors[0])})
        at_once = len(began)
        release.set()
    assert (extra.status_code, short.status_code, at_once) == (429, 200, 1)
    assert [report.result().status_code for report in reports] == [422] * 3


def test_a_start_removes_abandoned_uploads_and_no_others(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in (f"{PREFIX}dead", f"{PREFIX}lockless", "cortexserve-other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "scan.npy").touch()
    (tmp_path / f"{PREFIX}dead.lock").touch()

    async def beside_a_running_upload():
        async with upload_folder() as folder:
            (folder / "scan.npy").touch()
            remove_abandoned_uploads()
            assert {path.parent for path in tmp_path.glob("*/scan.npy")} == {
                folder,
                tmp_path / "cortexserve-other",
            }
            assert folder.stat().st_mode & 0o077 == 0

    asyncio.run(beside_a_running_upload())
    assert [path.name for path in tmp_path.iterdir()] == ["cortexserve-other"]
