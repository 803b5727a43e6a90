"""Every limit at its value and just past it, and usual work at ten times its size, under a memory cap."""

import asyncio
import gzip
import io
import json
import re
import resource
import socket
import time
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import nibabel
import numpy as np
import psutil
import pytest
from websockets.exceptions import ConnectionClosed

from app.http.protocols import HEADER_BYTES
from app.settings import Settings
from app.store.database import Store
from cortexserve.simulate.cohorts import simulate_cohort
from cortexserve.simulate.recordings import simulate_recording
from cortexserve.wire import limits
from cortexserve.wire.frames import NPY_TYPE, pack_frame, pack_npy, unpack_npy
from models.emg.calibration.matching import MAX_MUSCLES, MAX_UNITS
from models.emg.scores import r2
from tests.support.decoders import MUSCLES, UNITS
from tests.support.processes import cap, forked, wait_until
from tests.support.service import calibration_body
from tests.support.streams import (
    SPIKES,
    calibrated,
    decoded,
    exchange,
    is_close,
    offline,
    open_stream,
    refusal,
)

# What the server may allocate beyond what it holds when idle.
HEADROOM = 2048 * limits.MIB
NPY = {"content-type": NPY_TYPE}
RANDOM = np.random.default_rng(0)
SESSIONS = Settings.model_fields["max_sessions"].default


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with forked(folder := tmp_path_factory.mktemp("limits")) as server:
        server.folder, idle = folder, psutil.Process(server.process.pid).memory_info()
        cap(server.process, resource.RLIMIT_DATA, idle.data + HEADROOM)
        calibrated(server.client, "bystander")
        calibrated(server.client, "s")
        yield server
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]
        print(f"\nPeak memory above idle: {int(peak) // 1024 - idle.rss // limits.MIB} MiB")


@pytest.fixture(autouse=True)
def unharmed(server):
    yield
    assert '"level": "error"' not in server.log.read_text()
    server.client.post("/sessions/bystander/reset")
    assert is_close(decoded(server.client, "bystander", SPIKES[:5]), offline(SPIKES[:5]))


@cache
def scans():
    return simulate_cohort(100, sites=1).vectors


def subjects(count):
    vectors = np.resize(scans().astype(np.float16), (count, scans().shape[1]))
    vectors[:, :1000] += RANDOM.standard_normal((count, 1000), np.float32) / 5
    return pack_npy(vectors)


def calibrate(client, bins=400, units=2, muscles=1, windows=1, session="fitted", **fields):
    spikes = RANDOM.poisson(1, (windows, bins, units))
    emg = spikes[..., :1] + RANDOM.integers(2, size=(windows, bins, muscles))
    parts = [
        {"spikes": each.tolist(), "emg": labels.tolist()} for each, labels in zip(spikes, emg, strict=True)
    ]
    body = {"windows": parts, "bin_size_s": 0.05, **fields}
    return client.post(f"/calibrate?session_id={session}&force=true", json=body)


def replay(client, bins, units=2, muscles=1):
    calibrate(client, units=units, muscles=muscles).raise_for_status()
    return client.post(
        "/decode?session_id=fitted", content=pack_npy(np.ones((bins, units), "u1")), headers=NPY
    )


def binary_body(client, size):
    """Bins of 256 units in float64, with the header padded to make up the size."""
    calibrate(client, units=256).raise_for_status()
    bins = size // 2048 - 1
    header = f"{{'descr': '<f8', 'fortran_order': False, 'shape': ({bins}, 256)}}"
    header = header.ljust(size - bins * 2048 - 10).encode()
    body = b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + bytes(bins * 2048)
    return client.post("/decode?session_id=fitted", content=body, headers=NPY)


def json_body(client, size):
    return client.post("/decode?session_id=s", content=json.dumps({"spikes": [0] * UNITS}).ljust(size))


def chunked_body(client, size):
    body = json.dumps({"spikes": [0] * UNITS}).ljust(size).encode()
    parts = (body[first : first + limits.MIB] for first in range(0, size, limits.MIB))
    return client.post("/decode?session_id=s", content=parts)


def first_bin(client, start):
    calibrate(client, session="far").raise_for_status()
    return client.post("/decode?session_id=far&on_gap=continue", json={"spikes": [0, 0], "start": start})


def one_subject(client, **fields):
    return client.post("/abide/qc", json={"vectors": scans()[:1].tolist(), **fields})


def upload(client, *files, **others):
    return client.post("/abide/qc", files=[*(("files", file) for file in files), *others.items()])


def many_files(client, count):
    junk = [("files", (f"{number}.npy", b"junk")) for number in range(count - 1)]
    return client.post("/abide/read", files=[("files", ("scan.npy", pack_npy(scans()[0]))), *junk])


def packed_file(client, size):
    file, vector = io.BytesIO(), scans()[:1]
    spare = size - len(pack_npy(vector)) - len(pack_npy(np.zeros(0, "u1")))
    np.savez_compressed(file, X=vector, spare=np.zeros(spare, "u1"))
    return upload(client, ("cohort.npz", file.getvalue()))


def with_blank_lines(text, size):
    return (text.encode() + b"\n".ljust(4096) * (size // 4096))[:size]


def padded_table(client, size):
    rows = "\n".join(",".join(map(str, row)) for row in RANDOM.normal(size=(150, 100)).round(3))
    return upload(client, ("series.csv", with_blank_lines(rows, size)))


def phenotype_table(client, size):
    table = with_blank_lines("subject,age\nsub-1,20", size)
    return upload(client, ("sub-1.npy", pack_npy(scans()[0])), phenotype=("people.csv", table))


def post_npy(client, path, body):
    return client.post(path, content=body, headers=NPY)


LIMITS = {
    "JSON body": (limits.JSON_BYTES, json_body),
    "JSON body of no stated length": (limits.JSON_BYTES, chunked_body),
    "binary body": (limits.BINARY_BYTES, binary_body),
    "bins": (limits.DECODE_BINS, replay),
    "values in an answer": (limits.DECODE_VALUES // 128, lambda c, n: replay(c, n, muscles=128)),
    "start": (limits.LAST_START, first_bin),
    "session id": (64, lambda c, n: calibrate(c, session="s" * n)),
    "calibration bins": (limits.CALIBRATION_BINS, lambda c, n: calibrate(c, n, units=24, muscles=4)),
    "windows": (limits.CALIBRATION_WINDOWS, lambda c, n: calibrate(c, 1, windows=n)),
    "units": (MAX_UNITS, lambda c, n: calibrate(c, units=n)),
    "muscles": (MAX_MUSCLES, lambda c, n: calibrate(c, muscles=n)),
    "name": (limits.NAME_LENGTH, lambda c, n: calibrate(c, muscles=1, unit_ids=["u" * n, "v"])),
    "subjects": (limits.SUBJECTS, lambda c, n: post_npy(c, "/abide/embed", subjects(n))),
    "subjects of a site": (
        limits.SITE_SUBJECTS,
        lambda c, n: post_npy(c, "/abide/sites?site=a", subjects(n)),
    ),
    "reconstructions": (
        limits.RECONSTRUCTIONS,
        lambda c, n: post_npy(c, "/abide/qc?reconstruction=true", subjects(n)),
    ),
    "time points": (
        limits.TIME_POINTS,
        lambda c, n: post_npy(c, "/abide/embed", pack_npy(RANDOM.normal(size=(n, 100)))),
    ),
    "embedding width": (
        limits.EMBEDDING_WIDTH,
        lambda c, n: c.post("/abide/cluster", json={"embeddings": RANDOM.normal(size=(12, n)).tolist()}),
    ),
    "id": (limits.ID_LENGTH, lambda c, n: one_subject(c, ids=["s" * n])),
    "phenotype columns": (
        limits.PHENOTYPE_COLUMNS,
        lambda c, n: one_subject(c, phenotype={str(column): [1] for column in range(n)}),
    ),
    "files": (limits.UPLOAD_FILES, many_files),
    "unpacked size": (limits.UNPACKED_BYTES, packed_file),
    "table": (limits.TABLE_BYTES, padded_table),
    "phenotype table": (limits.PHENOTYPE_BYTES, phenotype_table),
}


@pytest.mark.parametrize("name", LIMITS)
def test_at_a_limit_it_works_and_just_past_it_is_refused(server, name):
    limit, send = LIMITS[name]
    assert refusal(send(server.client, limit + 1)) in ((413, "too_large"), (422, "invalid_input"))
    answer = send(server.client, limit)
    assert answer.status_code == 200, answer.text


def test_a_report_past_its_subjects_is_refused(server):
    files = {"files": ("cohort.npy", subjects(limits.REPORT_SUBJECTS + 1))}
    assert refusal(server.client.post("/abide/report", files=files)) == (413, "too_large")


@pytest.mark.parametrize(
    ("field", "limit"), [("files", limits.IMAGE_BYTES), ("atlas_image", limits.ATLAS_BYTES)]
)
def test_an_image_is_refused_by_the_size_that_its_header_states(server, field, limit):
    def image(shape):
        header = nibabel.Nifti1Header()
        header.set_data_shape(shape)
        header.set_data_dtype("f4")
        return gzip.compress(header.binaryblock + bytes(4))

    labels = nibabel.Nifti1Image(np.arange(1, 101, dtype="i2").reshape(4, 5, 5), np.eye(4)).to_bytes()
    files = {"files": ("bold.nii.gz", image((4, 5, 5, 200))), "atlas_image": ("atlas.nii", labels)}
    for extra in (0, 1):
        slices = limit // (4 * 256 * 256) + extra
        shape = (256, 256, 1, slices) if field == "files" else (256, 256, slices)
        answer = server.client.post("/abide/qc", files=files | {field: ("large.nii.gz", image(shape))})
        # At the limit it is read on, and found to have no voxels or no TR.
        assert refusal(answer)[0] == (413 if extra else 422), answer.text


@pytest.mark.parametrize("path", ["/decode?session_id=s", "/calibrate?session_id=s", "/abide/embed"])
@pytest.mark.parametrize("shape", ["[", '{"a":', "0,", "[],", '{"spikes":[]},'])
def test_a_body_of_nothing_but_nesting_or_tiny_items_is_refused(server, path, shape):
    field = {"/d": "spikes", "/c": "windows", "/a": "vectors"}[path[:2]]
    items = shape * ((limits.JSON_BYTES - 20) // len(shape))
    answer = server.client.post(path, content=f'{{"{field}":[{items.removesuffix(",")}]}}')
    assert refusal(answer)[0] in (413, 422) and len(answer.content) < 500


def test_frames(server):
    calibrate(server.client, units=8, muscles=MUSCLES, session="framed").raise_for_status()
    bins = np.ones(((limits.FRAME_BYTES - 8) // 8, 8), np.uint8)
    with open_stream(server.url, "framed") as stream:
        assert exchange(stream, 0, np.ones(bins.size + 1, np.uint8))[1]["error"]["code"] == "too_large"
        assert len(exchange(stream, 0, bins)[0]) == len(bins)
        with pytest.raises(ConnectionClosed) as closed:
            exchange(stream, 0, np.ones(2 * limits.FRAME_BYTES, np.uint8))
        assert closed.value.rcvd is None or closed.value.rcvd.code == 1009


def test_a_client_that_never_reads_its_stream_is_held_up(server):
    calibrate(server.client, units=1, muscles=MAX_MUSCLES, session="deaf").raise_for_status()
    with open_stream(server.url, "deaf", "&on_gap=continue", max_queue=1, close_timeout=0) as stream:
        for number in range(200):
            stream.send(pack_frame(number * 20_000, np.ones(20_000, np.uint8)))
        wait_until(lambda: server.client.get("/sessions/deaf").json()["idle_s"] > 1)
        assert server.client.get("/sessions/deaf").json()["next"] < 20 * 20_000


def start_upload(server, stated, sent):
    raw = socket.create_connection(("127.0.0.1", server.port), 60)
    head = f"POST /decode?session_id=s HTTP/1.1\r\nHost: localhost\r\nContent-Type: {NPY_TYPE}\r\n"
    raw.sendall(f"{head}Content-Length: {stated}\r\n\r\n".encode() + bytes(sent))
    return raw


def test_a_body_that_states_too_much_is_refused_before_it_is_sent(server):
    with start_upload(server, limits.BINARY_BYTES + 1, 0) as raw:
        assert raw.recv(12) == b"HTTP/1.1 413"


def test_headers(server):
    head = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nLong: ".ljust(HEADER_BYTES - 4, b"x")
    for end, answer in ((b"\r\n\r\n", b"200 OK"), (b"xxxxx", b'"code": "invalid_http"')):
        with socket.create_connection(("127.0.0.1", server.port), 60) as raw:
            raw.sendall(head + end)
            assert answer in raw.recv(4096)


def test_bytes_in_flight(server):
    probe, held = 2 * limits.MIB, limits.BINARY_BYTES - limits.MIB // 2
    with ExitStack() as stack:
        for _ in range(limits.BYTES_IN_FLIGHT // limits.BINARY_BYTES):
            stack.enter_context(start_upload(server, limits.BINARY_BYTES, held))
        time.sleep(1)  # A probe that overlaps an upload's last pieces could get that one refused.
        wait_until(lambda: json_body(server.client, probe + 1).status_code == 429)
        assert json_body(server.client, probe).status_code == 200
    wait_until(lambda: json_body(server.client, probe + 1).status_code == 200)


def test_stored_sites(server):
    fingerprint = server.client.get("/models").json()["connectome"]["fingerprint"]
    stored = len(server.client.get("/abide/sites").json()["stored"])
    with closing(Store(f"sqlite:///{server.folder}/test.db")) as store:
        for number in range(stored, limits.STORED_SITES - 1):
            asyncio.run(store.sites.put(fingerprint, f"filler-{number}", b""))
    assert post_npy(server.client, "/abide/sites?site=last", subjects(12)).status_code == 200
    assert refusal(post_npy(server.client, "/abide/sites?site=more", subjects(12))) == (413, "too_large")


def test_ten_times_the_usual_work(server):
    """Usual is a minute's calibration and an hour's replay. The limit on subjects is twenty studies."""
    day = simulate_recording(seconds=600, units=96)
    report = server.client.post("/calibrate?session_id=long", json=calibration_body(day)).json()
    assert report["applied"] and report["bins"] == 30_000
    for _ in range(2):
        answer = post_npy(server.client, "/decode?session_id=long", pack_npy(np.tile(day.spikes, (30, 1))))
        assert r2(day.emg, unpack_npy(answer.content)[-30_000:]) > report["r2_after"] > 0.5


def test_sessions(server):
    client = server.client
    file, present = (
        client.get("/sessions/s/calibration").content,
        sum(view["in_memory"] for view in client.get("/sessions").json()["sessions"]),
    )
    for number in range(present, SESSIONS):
        client.put(f"/sessions/rig-{number}/calibration", content=file).raise_for_status()
    assert refusal(client.put("/sessions/more/calibration", content=file)) == (429, "too_many_sessions")
    assert is_close(decoded(client, f"rig-{SESSIONS - 1}", SPIKES[:5]), offline(SPIKES[:5]))
    client.delete(f"/sessions/rig-{SESSIONS - 1}")
    assert client.put("/sessions/more/calibration", content=file).status_code == 200
