from types import SimpleNamespace

import pytest

from cortexserve.wire.decoding import Window
from tests.support.decoders import calibrate, day, decode, tiny_checkpoint, tiny_decoder
from tests.support.service import calibration_body, in_process


@pytest.fixture
def client(tmp_path):
    """The service with a `stream` checkpoint."""
    with in_process(tmp_path, decoder=tiny_checkpoint(tmp_path / "model", "stream")) as client:
        yield client


@pytest.fixture(params=["linear", "stream", "cortexfm"])
def rig(request, tmp_path):
    """The service with each decoder. `open(name, day)` calibrates a session and gives its offline decoder."""
    decoder = tiny_decoder(request.param)
    with in_process(tmp_path, decoder=tiny_checkpoint(tmp_path / "model", request.param)) as client:

        def open_session(name, number=0):
            part = day(number)[:600]
            assert client.post(
                f"/calibrate?session_id={name}&force=true", json=calibration_body(part)
            ).is_success
            calibration, _ = calibrate(decoder, [Window(part.spikes, part.emg)], bin_size_s=part.bin_size_s)
            return lambda spikes: decode(decoder, calibration, spikes)

        yield SimpleNamespace(client=client, open=open_session)
