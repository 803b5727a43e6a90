"""A session with no server. tests/app/decoding checks that the service gives the same."""

import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import r2_score

from cortexserve.client import Session as ClientSession
from cortexserve.errors import ConflictError, InputError
from models.emg import Session, load_decoder
from models.emg.session import step_together
from tests.support.decoders import BIN_SIZE_S, day, decode, tiny_checkpoint, tiny_decoder

FIRST, REST = day()[:1200], day()[1200:]
KINDS = ["linear", "stream", "cortexfm"]


def calibrated(decoder, part=FIRST):
    session = Session(decoder)
    session.calibrate(part.spikes, part.emg, bin_size_s=BIN_SIZE_S, muscles=part.muscles)
    return session


def test_linear_decodes_what_it_has_not_seen():
    session = calibrated(load_decoder("linear"))
    emg = np.array([session.step(counts) for counts in REST.spikes])
    assert r2_score(REST.emg, emg, multioutput="variance_weighted") > 0.4
    assert (session.muscles, session.bin_size_s, session.info()["next"]) == (
        REST.muscles,
        BIN_SIZE_S,
        len(REST),
    )


@pytest.fixture(scope="module", params=KINDS)
def fitted(request):
    return calibrated(tiny_decoder(request.param))


@given(cuts=st.sets(st.integers(1, 59), max_size=12))
def test_the_output_does_not_depend_on_how_bins_are_cut(fitted, cuts):
    fitted.reset()
    emg = np.vstack([fitted.step(part) for part in np.split(REST.spikes[:60], sorted(cuts))])
    np.testing.assert_allclose(
        emg, decode(fitted.decoder, fitted.fit.calibration, REST.spikes[:60]), atol=1e-4
    )


def test_sessions_in_one_batch_equal_each_alone(fitted):
    sessions = [calibrated(fitted.decoder, day(number)[:600]) for number in range(3)]
    spikes = [day(number).spikes[600:620] for number in range(3)]
    for session, counts, emg in zip(sessions, spikes, step_together(sessions, spikes), strict=True):
        np.testing.assert_allclose(emg, decode(session.decoder, session.fit.calibration, counts), atol=1e-4)


def test_a_calibration_takes_its_bins_through_the_decoder_once():
    decoder, bins = tiny_decoder("cortexfm"), []
    advance = decoder.advance
    decoder.advance = lambda *arguments: bins.append(arguments[1].shape[1]) or advance(*arguments)
    assert calibrated(decoder).fit.report.r2_before is not None and sum(bins) == len(FIRST)


def test_refusals_and_ctrl_c_leave_the_session_as_it_was():
    session = Session(load_decoder("linear"))
    with pytest.raises(ConflictError, match="calibrate first"):
        session.step(REST.spikes[0])
    session = calibrated(session.decoder)
    first = session.decode(REST.spikes[:10])

    def interrupt(bins):
        raise KeyboardInterrupt

    with pytest.raises(InputError, match="not applied"):
        session.calibrate(FIRST.spikes, np.random.default_rng(0).random((1200, 3)), bin_size_s=BIN_SIZE_S)
    with pytest.raises(InputError, match="must hold 24 counts"):
        session.step(REST.spikes[0, 1:])
    with pytest.raises(KeyboardInterrupt):
        session.decode(REST.spikes, interrupt)
    emg = np.vstack([first, session.decode(REST.spikes[10:])])
    np.testing.assert_allclose(emg, decode(session.decoder, session.fit.calibration, REST.spikes), atol=1e-4)


def test_a_saved_calibration_keeps_its_output_and_its_age(tmp_path, monkeypatch):
    decoder = load_decoder(tiny_checkpoint(tmp_path / "model", "stream"), "cpu")
    session, tomorrow = calibrated(decoder), time.time() + 13 * 3600
    session.export_calibration(tmp_path / "saved")
    expected = session.decode(REST.spikes)
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    cautious, told = Session(decoder), Session(decoder, reuse=True)
    for other in (cautious, told):
        other.import_calibration(tmp_path / "saved")
    np.testing.assert_array_equal(told.decode(REST.spikes), expected)
    cautious.skip(3)
    with pytest.raises(ConflictError, match="pass reuse=True"):
        cautious.step(REST.spikes[0])


def test_it_has_the_methods_of_the_clients_session():
    public = {name for name in dir(ClientSession) if name[0] != "_"}
    assert public - set(dir(Session(load_decoder("linear")))) == {"recoveries"}


def test_told_to_replace_linear_takes_other_muscles():
    session = calibrated(load_decoder("linear"))
    with pytest.raises(InputError, match="has 3 muscles"):
        session.calibrate(FIRST.spikes, FIRST.emg[:, :2], bin_size_s=BIN_SIZE_S)
    session.calibrate(FIRST.spikes, FIRST.emg[:, :2], bin_size_s=BIN_SIZE_S, mode="replace")
    assert r2_score(REST.emg[:, :2], session.decode(REST.spikes), multioutput="variance_weighted") > 0.3
    session.calibrate(FIRST.spikes[:, 1:], FIRST.emg[:, :1], bin_size_s=BIN_SIZE_S)
    assert (session.units, len(session.muscles)) == (23, 1)
