import numpy as np
import pytest
from scipy.signal import lfilter

from cortexserve.errors import InputError
from cortexserve.simulate.recordings import simulate_recording
from tests.support.recordings import assert_same_recording


def r2_of_a_linear_filter(fitted, scored):
    def features(recording):
        filtered = [lfilter([1 - decay], [1, -decay], recording.spikes, axis=0) for decay in (0.7, 0.9)]
        return np.column_stack([*filtered, np.ones(len(recording))])

    weights = np.linalg.lstsq(features(fitted), fitted.emg)[0]
    return 1 - np.mean((features(scored) @ weights - scored.emg) ** 2) / scored.emg.var(axis=0).mean()


def test_a_filter_decodes_its_own_day_best_and_another_animal_not_at_all():
    day = simulate_recording()
    others = day, simulate_recording(day=1), simulate_recording(seed=1)
    own, later, stranger = (r2_of_a_linear_filter(day[:3000], other[3000:]) for other in others)
    assert 0.6 < own < 0.85
    assert stranger < 0 < later < own - 0.02
    assert day.emg.min() >= 0


def test_a_longer_recording_begins_with_the_shorter_one():
    assert_same_recording(simulate_recording(seconds=9, day=2)[:150], simulate_recording(seconds=3, day=2))


@pytest.mark.parametrize("options", [{"seconds": 0}, {"units": 0}, {"day": -1}, {"bin_size_s": 0}])
def test_impossible_sizes_are_refused(options):
    with pytest.raises(InputError, match="at least one bin"):
        simulate_recording(**options)
