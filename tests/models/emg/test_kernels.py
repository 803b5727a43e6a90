"""The compiled arithmetic against numpy's and torch's, at sizes that fill no vector evenly."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from cortexserve.errors import CheckpointError
from models.emg import kernels
from models.emg.decoder import Layout, Readout
from models.emg.decoders.stream import Stream, StreamSizes, StreamStepper
from models.emg.scaling import Scaling


@pytest.mark.parametrize("seed", range(12))
def test_scaling_and_readout_follow_their_formulas(seed):
    random = np.random.default_rng(seed)
    bins, units, muscles = random.integers(1, [9, 70, 11])

    def draw(*shape):
        return random.standard_normal(shape, np.float32)

    spikes = random.integers(0, 256, (units, 2 * bins), np.uint8).T[::2]
    gain, offset, adapter, root = draw(units) / 9, draw(units), draw(units, units), bool(seed % 2)
    expected = ((spikes.astype(float) ** (0.5 if root else 1)) * gain + offset).clip(-3, 3)
    np.testing.assert_allclose(Scaling(root, gain, offset, 3.0)(spikes), expected, atol=1e-5)
    inputs = Scaling(root, gain, offset, 3.0, adapter)(spikes)
    np.testing.assert_allclose(inputs, expected @ adapter, atol=1e-4)

    scale, weights, bias, prediction = draw(muscles), draw(units, muscles), draw(muscles), draw(bins, muscles)
    readout = Readout(scale, weights, bias, np.full(muscles, -4), np.full(muscles, 5))
    emg = (prediction * scale + expected @ weights + bias).clip(-4, 5)
    np.testing.assert_allclose(readout(expected, prediction), emg, atol=1e-4)


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_a_sum_that_is_not_finite_is_refused_and_not_clipped(value):
    ones = np.ones(2)
    with pytest.raises(CheckpointError, match="overflow"):
        Readout(ones, np.full((3, 2), 2), ones, 0 * ones, ones)(np.full((1, 3), value), np.ones((1, 2)))


def test_a_prediction_that_has_run_away_is_refused_and_not_clipped():
    ones = np.ones(2)
    with pytest.raises(CheckpointError, match="overflow"):
        Readout(ones, np.ones((3, 2)), ones, 0 * ones, ones)(np.ones((1, 3)), np.full((1, 2), 1e20))


def test_tanh_is_exact_to_single_precision():
    values = np.r_[np.linspace(-12, 12, 4001), -1e30, 1e-20, 1e30].astype(np.float32)
    np.testing.assert_allclose([*map(kernels._tanh, values)], np.tanh(values.astype(float)), rtol=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_a_stream_of_any_size_is_torchs_however_it_is_cut_and_batched(seed):
    random = np.random.default_rng(seed)
    units, muscles, width, hidden, layers, sessions = random.integers(1, [40, 7, 40, 40, 4, 6]).tolist()
    layout = Layout(units, ("muscle",) * muscles, 0.02)
    torch.manual_seed(seed)
    network = Stream(layout, StreamSizes(width, hidden, layers)).eval()
    stepper = StreamStepper(network, torch.device("cpu"))
    inputs = 4 * random.standard_normal((sessions, 20, units), np.float32)
    fresh = np.stack([stepper.start(layout)] * sessions)
    _, *whole = stepper.advance(fresh, inputs, layout)
    for found, expected in zip(whole, network(torch.tensor(inputs)), strict=True):
        np.testing.assert_allclose(found, expected.detach(), atol=1e-4)

    state = fresh[-1:]
    for bins in np.split(np.arange(20), [1, 2, 9]):
        state, _, prediction = stepper.advance(state, inputs[-1:, bins], layout)
        np.testing.assert_allclose(prediction, whole[1][-1:, bins], atol=1e-6)


def test_arrays_that_do_not_fit_are_never_read():
    ones = np.ones(4, np.float32)
    with pytest.raises(AssertionError):
        Scaling(True, ones, ones, 3.0)(np.ones((1, 5), np.uint8))
    with pytest.raises(AssertionError):
        Readout(ones, np.ones((3, 4)), ones, ones, ones)(np.ones((1, 2)), np.ones((1, 4)))


def test_a_damaged_cache_of_compiled_code_stops_nothing(tmp_path):
    def tanh_of_one():
        command = [sys.executable, "-c", "from models.emg.kernels import _tanh; print(_tanh(1))"]
        return float(subprocess.check_output(command, env={**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}))

    first, cached = tanh_of_one(), list(tmp_path.rglob("*.nb?"))
    for file in cached:
        file.write_bytes(file.read_bytes()[:40])
    assert cached and tanh_of_one() == first == pytest.approx(np.tanh(1))


def test_only_calm_bins_are_summed_but_all_are_counted():
    spikes = np.random.default_rng(0).integers(0, 256, (33, 50), np.uint8).T
    totals, sums = spikes.sum(axis=1), np.ones(33, np.float32)
    most = np.sort(totals)[19]
    assert kernels.sum_calm(spikes, most, sums) == ((totals <= most).sum(), totals.sum())
    np.testing.assert_array_equal(sums, 1 + spikes[totals <= most].sum(axis=0))
