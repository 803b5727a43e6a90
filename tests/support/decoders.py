"""Small decoders and simulated days."""

import json
from functools import cache

import numpy as np
import torch

from cortexserve.recording import write_recording
from cortexserve.simulate.recordings import simulate_recording
from cortexserve.wire.decoding import CalibrationRequest
from models.emg.calibration import fitting
from models.emg.calibration.bins import read_bins
from models.emg.decoder import Layout
from models.emg.decoders.cortexfm.network import CortexFMSizes
from models.emg.decoders.loading import KINDS, DecoderModel, EmgUnits, TrainedDecoder, load_decoder
from models.emg.decoders.stream import StreamSizes
from models.emg.decoding import features_of
from models.emg.scaling import measure_units
from training import pretrain

CPU = torch.device("cpu")
UNITS, MUSCLES, BIN_SIZE_S = 24, 3, 0.05
TINY = {
    "stream": StreamSizes(width=16, hidden=24, layers=2),
    "cortexfm": CortexFMSizes(
        width=16, heads=2, layers=2, feedforward=32, projection=8, positions=8, window=8
    ),
}


@cache
def day(number=0, seconds=90.0):
    return simulate_recording(
        seconds=seconds, units=UNITS, muscles=MUSCLES, bin_size_s=BIN_SIZE_S, day=number
    )


def tiny_model(kind, layout=None, sizes=None, seed=0, noise=0.1):
    """Random weights, with none left at the ones and zeros that would hide a mistake."""
    layout, sizes = layout or Layout(UNITS, day().muscles, BIN_SIZE_S), sizes or TINY[kind]
    torch.manual_seed(seed)
    network = KINDS[kind][0](layout, sizes).eval()
    with torch.no_grad():
        for weight in network.parameters():
            weight += noise * torch.randn_like(weight)
    spikes = np.random.default_rng(seed).poisson(0.8, (400, layout.units)).astype(np.uint8)
    ones = np.ones(len(layout.muscles), np.float32)
    units = EmgUnits(ones, 0 * ones, -50 * ones, 50 * ones)
    statistics = measure_units(spikes, layout.bin_size_s)
    return DecoderModel(kind, layout, sizes, network, "standard", statistics, units, {})


def tiny_decoder(kind, **options):
    return load_decoder(kind, CPU) if kind == "linear" else TrainedDecoder(tiny_model(kind, **options), CPU)


def calibrate(decoder, windows, *, previous=None, **names):
    """A fit of these bins alone and its report, with none of a session's guards."""
    bins = read_bins(decoder, CalibrationRequest(list(windows), **names), previous)
    fitting.check_length(decoder, bins)
    if bins.emg is None:
        return fitting.rescaled(decoder, bins, previous), bins.report()
    plain, report = fitting.fit_plainly(decoder, bins, previous)
    return fitting.adapted(decoder, bins, plain, previous), report


def decode(decoder, calibration, spikes):
    """The EMG that a session must give from a fresh state, worked out without one."""
    inputs = calibration.inputs(spikes)
    return calibration.readout(*features_of(decoder, calibration.layout, inputs))


def tiny_checkpoint(folder, kind, **options):
    """What to serve as the decoder: `linear`, or a folder of random weights."""
    if kind == "linear":
        return kind
    tiny_model(kind, **options).save(folder, {}, "# A test model")
    return str(folder)


def pretrain_arguments(folder, kind, steps, **settings):
    """For training on two simulated days, which are written beside the checkpoint `folder / "out"`."""
    for number in range(2):
        write_recording(folder / "data" / f"day{number}.npz", day(number), overwrite=True)
    sizes = {name: value for name, value in vars(TINY[kind]).items() if "dropout" not in name}
    own = {"window": 24, "batch_size": 16} if kind == "stream" else {"batch_size": 24, "learning_rate": 4e-3}
    config = json.dumps(sizes | {"warmup_steps": 10, "learning_rate": 1e-2} | own | settings)
    paths = ["--data", str(folder / "data"), "--out", str(folder / "out")]
    return [*paths, "--model", kind, "--steps", str(steps), "--config", config]


def trained_checkpoint(folder, kind, steps=150):
    pretrain.main([*pretrain_arguments(folder, kind, steps), "--device", "cpu"])
    return folder / "out"
