"""Feedback, and the footing that a session decodes on."""

import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import r2_score

from cortexserve.errors import ConflictError
from models.emg import Session, load_decoder
from models.emg import session as sessions
from models.emg.scores import r2
from models.emg.trail import Trail
from tests.models.emg.test_weighing import DAY, good
from tests.support.decoders import BIN_SIZE_S, tiny_decoder

LIVE = DAY[2400:]


def play(session, emg, learn=True):
    parts = []
    for first in range(0, len(emg), 20):
        parts.append(session.decode(LIVE.spikes[first : first + 20]))
        report = session.feedback(emg[first : first + 20], learn=learn)
    return np.vstack(parts), report


def test_the_live_score_is_that_of_the_last_minutes_answers():
    output, report = play(good(), LIVE.emg + 0.05)
    scored = LIVE.emg[-1200:] + 0.05, output[-1200:]
    assert report.r2_live == pytest.approx(r2_score(*scored, multioutput="variance_weighted"), abs=1e-5)
    assert report.r2_per_muscle == pytest.approx(r2_score(*scored, multioutput="raw_values"), abs=1e-5)


def test_feedback_counts_once_and_only_for_recent_bins():
    session = good()
    session.decode(LIVE.spikes[:600])
    assert [session.feedback(LIVE.emg[380:end], 380).bins for end in (400, 400, 410)] == [20, 0, 10]
    for start, code in ((0, "feedback_too_late"), (590, "not_decoded")):
        with pytest.raises(ConflictError) as caught:
            session.feedback(LIVE.emg[:20], start)
        assert caught.value.code == code


def test_after_wrong_feedback_a_moment_that_fits_is_not_learned_from():
    wrong, session = np.roll(LIVE.emg, 16, axis=0), good()
    wrong[500:700] = LIVE.emg[500:700]
    _, report = play(session, wrong[:700])
    assert (report.learned_bins, report.problems[0].code) == (0, "emg_in_doubt")
    wrong[500:] = LIVE.emg[500:]
    assert play(good(), wrong)[1].learned_bins > 0


def test_a_fall_in_the_score_advises_a_calibration():
    assert not play(good(), LIVE.emg, learn=False)[1].drift.recalibrate
    assert "less accurate" in play(good(), LIVE.emg * 0.4, learn=False)[1].drift.reason


@pytest.mark.parametrize("kind", ["linear", "stream", "cortexfm"])
def test_learning_follows_an_electrodes_gain_and_can_be_undone(kind):
    session, emg = Session(tiny_decoder(kind)), LIVE.emg[:1000] * 1.8
    session.calibrate(DAY.spikes[:800], DAY.emg[:800], bin_size_s=BIN_SIZE_S, force=True)
    fixed = session.decode(LIVE.spikes[:1000])
    session.reset()
    learned, _ = play(session, emg)
    assert r2(emg[600:], learned[600:]) > r2(emg[600:], fixed[600:]) + 0.02
    assert [entry.action for entry in session.calibrations()] == ["learned", "replaced"]
    session.undo()
    session.reset()
    np.testing.assert_allclose(session.decode(LIVE.spikes[:1000]), fixed, atol=1e-5)


def test_a_lesson_fades_in():
    session, unchanged = good(), good().decode(LIVE.spikes[:130])
    play(session, LIVE.emg[:100] * 1.8)
    learned = Session(session.decoder, session.fit).decode(LIVE.spikes[:130])
    shares = np.minimum(np.arange(1, 31) / 11, 1)[:, None]
    found = np.vstack([session.step(LIVE.spikes[100]), session.decode(LIVE.spikes[101:130])])
    assert np.abs(learned - unchanged).max() > 0.02
    np.testing.assert_allclose(found, (unchanged[100:] * (1 - shares) + learned[100:] * shares), atol=1e-5)


@pytest.mark.parametrize("emg", [np.roll(LIVE.emg, 16, axis=0), LIVE.emg * 1e-4, 0 * LIVE.emg])
def test_bad_labels_are_not_learned(emg):
    report = play(good(), emg[:600])[1]
    assert report.learned_bins == 0 and report.problems


def test_a_rig_in_real_time_never_waits_for_a_lesson(monkeypatch):
    session, release, learn = good(), threading.Event(), sessions.learn
    monkeypatch.setattr(sessions, "learn", lambda *arguments: release.wait(30) and learn(*arguments))
    session.decode(LIVE.spikes[:100])
    session.state.trail.began_at -= 5
    assert session.feedback(LIVE.emg[:100], learn=True).learned_bins == 0
    session.step(LIVE.spikes[100])
    release.set()
    session._learning.result()
    assert session.feedback(LIVE.emg[100], learn=True).learned_bins == 100


@pytest.mark.parametrize("signed", [False, True])
def test_a_silent_array_puts_the_output_at_rest_until_it_is_back(signed):
    emg = (DAY.emg[:, :1] - DAY.emg[:, 1:2]) * 500 - 80 if signed else DAY.emg
    session, spikes = Session(load_decoder("linear")), LIVE.spikes[:60].copy()
    session.calibrate(DAY.spikes[:1200], emg[:1200], bin_size_s=BIN_SIZE_S)
    spikes[20:40] = 0
    output, lost = zip(*[(session.step(counts), session.drift.signal_lost) for counts in spikes], strict=True)
    assert set(range(25, 40)) <= set(np.flatnonzero(lost)) <= set(range(20, 42))
    rest = -80 if signed else emg.min(axis=0)
    assert (np.abs(np.array(output[25:40]) - rest) < 0.03 * np.ptp(emg, axis=0)).all()
    session.reset()
    np.testing.assert_allclose(session.decode(spikes), output, rtol=1e-4, atol=1e-3)


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 0, 3, 400]), st.sampled_from([1, 5, 90, 500])), min_size=1, max_size=8
    )
)
def test_the_trail_holds_each_recent_bin_under_its_number(requests):
    trail, end, decoded = Trail(7, 1, 1, BIN_SIZE_S), 7, set()
    for gap, bins in requests:
        numbers = np.arange(end + gap, end := end + gap + bins)
        trail.add(int(numbers[0]), np.zeros((bins, 1), np.uint8), numbers[:, None])
        decoded.update(numbers.tolist())
    expected = [number if number in decoded else np.nan for number in range(end - 320, end)]
    np.testing.assert_array_equal(trail.between(end - 320, end)[1][:, 0], expected)
