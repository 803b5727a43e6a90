import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortexserve.recording import read_recording
from cortexserve.simulate.recordings import simulate_recording
from cortexserve.wire.decoding import Window
from models.emg.decoders.linear import LinearDecoder
from models.emg.drift import DriftMonitor
from tests.support.decoders import calibrate

SIMULATED = simulate_recording(seconds=400, units=48, muscles=2, bin_size_s=0.05)
TRAINING_DAYS = ["0821", "0822", "0823", "0824"]


def calibration_of(recording):
    window = Window(recording.spikes[:1200], recording.emg[:1200])
    return calibrate(LinearDecoder(), [window], bin_size_s=0.05)[0]


CALIBRATION = calibration_of(SIMULATED)


def each_second(calibration, spikes):
    monitor, findings = DriftMonitor(calibration, calibrated=True), []
    for first in range(0, len(spikes), 20):
        monitor.observe(spikes[first : first + 20])
        findings.append(monitor.drift)
    return findings


def first_advice(findings):
    return next((second + 1 for second, drift in enumerate(findings) if drift.recalibrate), None)


def with_fault(spikes, fault, seed=0):
    """The fault starts 100 s in."""
    spikes, random = spikes.copy(), np.random.default_rng(seed)
    late = spikes[2000:]
    if fault == "halved":
        third = random.permutation(spikes.shape[1])[: spikes.shape[1] // 3]
        late[:, third] = random.binomial(late[:, third], 0.5)
    else:
        late[:] = {"shifted": np.roll(late, 1, axis=1), "dropout": 0, "noise": 30}[fault]
    return spikes


@pytest.mark.parametrize(
    ("fault", "within_s"), [("halved", 60), ("shifted", 60), ("dropout", 5), ("noise", 30)]
)
def test_a_fault_is_reported_in_time_and_stays_reported(fault, within_s):
    findings = each_second(CALIBRATION, with_fault(SIMULATED.spikes[1200:], fault))
    assert 100 < first_advice(findings) <= 100 + within_s
    assert findings[-1].recalibrate and "recalibrate" in findings[-1].reason


def test_single_units_are_named_and_a_passing_burst_is_ignored():
    spikes, busiest = SIMULATED.spikes[1200:].copy(), int(SIMULATED.spikes.sum(0).argmax())
    other = (busiest + 1) % 48
    spikes[2000:, busiest] = 0
    spikes[2000:, other] += 12
    spikes[500:540] = 50
    findings = each_second(CALIBRATION, spikes)
    assert not any(drift.noisy_units or drift.silent_units for drift in findings[:100])
    assert (findings[130].silent_units, findings[130].noisy_units) == ((busiest,), (other,))
    assert first_advice(findings) is None


def test_advice_ends_with_the_dropout():
    spikes = SIMULATED.spikes[1200:].copy()
    spikes[400:800] = 0
    assert [second for second, drift in enumerate(each_second(CALIBRATION, spikes)) if drift.recalibrate] == [
        *range(21, 40)
    ]


@given(st.lists(st.integers(0, 3000), max_size=8))
def test_findings_do_not_depend_on_the_cuts(cuts):
    spikes = with_fault(SIMULATED.spikes[1200:4200], "shifted")
    whole, cut = (DriftMonitor(CALIBRATION, calibrated=True) for _ in range(2))
    whole.observe(spikes)
    for part in np.split(spikes, sorted(cuts)):
        cut = copy.deepcopy(cut)
        cut.observe(part)
    assert cut.drift == whole.drift


@pytest.mark.parametrize("date", TRAINING_DAYS)
def test_real_days_get_no_advice_until_a_fault_is_put_in(real_data, date):
    recording = read_recording(real_data / "miller" / f"spike_2012{date}.npz")
    calibration, spikes = calibration_of(recording), recording.spikes[1200:]
    assert first_advice(each_second(calibration, spikes)) is None
    for fault, seed in [("shifted", 0), *(("halved", seed) for seed in range(5))]:
        assert 100 < first_advice(each_second(calibration, with_fault(spikes[:3200], fault, seed))) <= 160


def test_the_real_dropout_is_reported_within_five_seconds(real_data):
    recording = read_recording(real_data / "miller" / "spike_20120912.npz")
    spikes = recording.spikes[1200:]
    begins = np.flatnonzero(np.convolve(spikes.sum(1), np.ones(200), "valid") == 0)[0]
    drift = each_second(calibration_of(recording), spikes[: begins + 100])[-1]
    assert drift.recalibrate and "silent" in drift.reason and len(drift.silent_units) > 80
