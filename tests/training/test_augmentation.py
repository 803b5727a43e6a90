import pytest
import torch

from training.emg_objectives import Augmentation

OFF = dict.fromkeys(["unit_dropout", "gain_noise", "offset_noise", "bin_dropout", "clean_share"], 0.0)


def test_a_unit_that_turns_over_takes_another_neurons_whole_signal():
    torch.manual_seed(0)
    windows, bins, units = 400, 5, 200
    # Each value names its own window, bin and unit.
    places = torch.arange(windows * bins * units).reshape(windows, bins, units)
    sources = Augmentation(**OFF, unit_turnover=0.4)(places.double()).long()
    window, number, unit = torch.unravel_index(sources, places.shape)
    own_window, own_number, own_unit = torch.unravel_index(places, places.shape)

    assert torch.equal(number, own_number)
    assert (window == window[:, :1]).all() and (unit == unit[:, :1]).all()
    # The share is uniform up to 0.4, and split evenly between the two kinds.
    for moved in (window != own_window, unit != own_unit):
        assert moved.double().mean() == pytest.approx(0.1, abs=0.01)
    assert not ((window != own_window) & (unit != own_unit)).any()


def test_clean_windows_are_left_as_they_are():
    torch.manual_seed(0)
    inputs = torch.randn(2000, 4, 10)
    same = (Augmentation(unit_turnover=0.4, clean_share=0.3)(inputs) == inputs).all(dim=(1, 2))
    assert same.double().mean() == pytest.approx(0.3, abs=0.03)
