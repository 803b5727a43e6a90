"""Whatever a frame, a .npy body or a calibration file holds: a sound result or a clear refusal."""

import io
import json
import struct
import warnings
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, scalar_dtypes
from safetensors.numpy import load, save

from cortexserve.errors import InputError
from cortexserve.wire.frames import pack_frame, pack_npy, unpack_frame, unpack_npy
from models.emg.calibration.files import checksum
from tests.support.decoders import MUSCLES, UNITS, tiny_checkpoint
from tests.support.service import in_process
from tests.support.streams import SPIKES, calibrated, decoded, refusal

NUMBERS = st.sampled_from([-1, 0, 1, 10**9, 2**64, 1e-9, 1e300]) | st.floats() | st.integers()
JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.text(st.characters(), max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)
ARRAYS = arrays(scalar_dtypes(), array_shapes(min_dims=0, min_side=0) | st.sampled_from([(2, UNITS), UNITS]))
HEADERS = st.builds(
    "{{'descr': {}, 'fortran_order': {}, 'shape': {}}}".format,
    st.sampled_from(
        ["'u1'", "'<f8'", "'O'", "'f4,f4'", "'(2,)u1'", "[('a', 'u1')]", "()", "'u1,'", "1", "'"]
    ),
    st.sampled_from(["True", "False", "0"]),
    st.lists(st.sampled_from([0, 1, 2, UNITS, -1, -2, 2**40, 2**70, True, 1.5]), max_size=3).map(tuple)
    | st.sampled_from(["(" * 300, "-" * 4000 + "1", "(1,) * 2", "(24L,)", "{[]}", "(" + "1," * 99 + ")"]),
)


@st.composite
def damaged(draw, whole):
    data = draw(whole)
    at = draw(st.integers(0, len(data)))
    return data[:at] + draw(st.binary(max_size=4)) + data[at + draw(st.integers(0, 4)) :]


def with_header(header, size):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header.encode() + bytes(size)


NPY_BODIES = (
    ARRAYS.map(pack_npy)
    | damaged(st.sampled_from([pack_npy(SPIKES[:2]), pack_npy(SPIKES[:1].astype(float))]))
    | st.builds(with_header, HEADERS, st.sampled_from([0, 1, 2, UNITS, 2 * UNITS]))
)


@pytest.fixture(scope="module", params=["linear", "stream"])
def client(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    with in_process(folder, decoder=tiny_checkpoint(folder / "model", request.param)) as client:
        calibrated(client, "s")
        client.exported = client.get("/sessions/s/calibration").content
        yield client


@given(st.binary(max_size=40), st.sampled_from(["u1", "<f4"]))
def test_a_frame_is_read_exactly_or_refused(frame, dtype):
    if len(frame) > 8 and (len(frame) - 8) % np.dtype(dtype).itemsize == 0:
        start, values = unpack_frame(frame, dtype)
        assert start == int.from_bytes(frame[:8], "little") and pack_frame(start, values) == frame
    else:
        with pytest.raises(InputError):
            unpack_frame(frame, dtype)


@given(
    st.lists(
        st.text(max_size=4)
        | st.binary(max_size=40)
        | st.builds(pack_frame, st.integers(0, 3) | st.integers(0, 2**64 - 1), arrays("u1", (2, UNITS))),
        max_size=5,
    )
)
def test_a_stream_answers_every_frame_and_stays_open(client, frames):
    client.post("/sessions/s/reset")
    with client.websocket_connect("/decode/stream?session_id=s&on_gap=continue") as socket:
        for frame in frames:
            socket.send_text(frame) if isinstance(frame, str) else socket.send_bytes(frame)
            while "text" in (message := socket.receive()) and "code" not in json.loads(message["text"]):
                pass
            if "text" in message:
                assert json.loads(message["text"])["code"] in ("bad_frame", "wrong_width", "start_mismatch")
            else:
                emg = np.frombuffer(message["bytes"], "<f4", offset=8)
                assert emg.size == (len(frame) - 8) // UNITS * MUSCLES and np.isfinite(emg).all()


@given(NPY_BODIES)
@example(with_header("{'descr': (), 'fortran_order': False, 'shape': ()}", 0))
def test_npy_is_read_as_numpy_reads_it_or_refused(body):
    with suppress(InputError), warnings.catch_warnings(action="ignore"):
        np.testing.assert_array_equal(unpack_npy(body), np.load(io.BytesIO(body)), strict=True)


@pytest.mark.filterwarnings("ignore")
@given(NPY_BODIES)
def test_any_npy_body_is_decoded_or_refused(client, body):
    answer = client.post("/decode?session_id=s", content=body, headers={"accept": "application/json"})
    if answer.status_code == 200:
        assert np.isfinite(np.array(answer.json()["emg"], float)).all()
    else:
        assert refusal(answer)[0] == 422


@given(st.data())
def test_a_damaged_calibration_is_refused(client, data):
    file = data.draw(damaged(st.just(client.exported)))
    answer = client.put("/sessions/s/calibration", content=file)
    assert answer.status_code == 200 or refusal(answer) == (422, "invalid_input")
    assert client.get("/sessions/s/calibration").content == client.exported


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(st.data())
def test_a_calibration_edited_by_another_program_is_refused_or_harmless(client, data):
    parts = load(client.exported)
    del parts["checksum"]
    facts = json.loads(parts["facts"].tobytes())
    for _ in range(data.draw(st.integers(1, 2))):
        if data.draw(st.booleans()):
            groups = [each for each in (facts, facts["layout"], facts["report"]) if isinstance(each, dict)]
            group, name = data.draw(st.sampled_from([(each, name) for each in groups for name in each]))
            group[name] = data.draw(NUMBERS | JSON)
            parts["facts"] = np.frombuffer(json.dumps(facts).encode(), np.uint8)
        else:
            name = data.draw(st.sampled_from(sorted({*parts, "columns"})))
            like = parts.get(name, np.arange(UNITS))
            parts[name] = data.draw(arrays(like.dtype, st.sampled_from([like.shape] * 4 + [(0,), (2, 2)])))
    answer = client.put("/sessions/edited/calibration", content=save(parts | {"checksum": checksum(parts)}))
    if answer.status_code != 200:
        assert refusal(answer) in ((422, "invalid_input"), (409, "wrong_model"))
        return
    spikes = np.resize(SPIKES, (120, answer.json()["units"]))
    spikes[-5:] = 255
    assert np.isfinite(decoded(client, "edited", spikes, reuse=True).astype(float)).all()
    assert client.get("/sessions/edited").json()["drift"]["shift"] is not None
    assert client.delete("/sessions/edited").status_code == 200
