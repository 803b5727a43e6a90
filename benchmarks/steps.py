"""The models alone on the CPU, with no server."""

from functools import partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.baselines import FRESH, in_onnx_runtime, stock_step
from benchmarks.inputs import Inputs
from benchmarks.stock import StockWindow, random_model
from benchmarks.table import heading, row, timings
from cortexserve.atlas import atlas_for
from models.connectome.cortex.model import CortexModel
from models.connectome.cortex.network import Cortex, CortexConfig
from models.emg.decoders.loading import TrainedDecoder
from models.emg.session import Session, step_together

CPU = torch.device("cpu")


def steps(inputs: Inputs) -> None:
    stream_steps(inputs)
    cortexfm_steps(inputs.recording.spikes)
    cortex_steps()


def stream_steps(inputs: Inputs) -> None:
    spikes = inputs.recording.spikes
    heading("stream, one step on one core")
    decoder = TrainedDecoder(random_model("stream"), CPU)
    with threadpool_limits(1):
        for title, in_onnx in (("stock torch", False), ("ONNX Runtime", True)):
            row(title, timings(partial(stock_step(in_onnx), spikes[:1].astype(np.float32), FRESH[None])))
        fitted = Session(decoder)
        fitted.calibrate(spikes[:3000], inputs.recording.emg[:3000], force=True)
        row("cortexserve, Session.step", timings(partial(fitted.step, spikes[0])))
        batch = [Session(decoder, fitted.fit) for _ in range(256)], list(spikes[:256, None])
        row("cortexserve, 256 sessions together", timings(partial(step_together, *batch)), 256)


def cortexfm_steps(spikes: np.ndarray) -> None:
    threads = torch.get_num_threads()
    heading(f"cortexfm, one window on {threads} cores")
    model, window = random_model("cortexfm"), torch.randn(1, 64, 64)
    stock, decoder = StockWindow(model.network).eval(), TrainedDecoder(model, CPU)
    with torch.inference_mode():
        row("stock torch", timings(partial(stock, window), 5))
    title = f"cortexserve, on its {decoder.description['path']} path"
    row(title, timings(partial(Session(decoder, uncalibrated=True).step, spikes[0]), 5))
    row("ONNX Runtime", timings(partial(in_onnx_runtime(stock, (window,), threads), window.numpy()), 5))


def cortex_steps() -> None:
    heading(f"cortex on {torch.get_num_threads()} cores")
    network, edges = Cortex(CortexConfig()).eval(), torch.randn(16, CortexConfig.edges)
    model = CortexModel(atlas_for(100), np.zeros((1, CortexConfig.edges), np.float32), network)
    model.tune(gpu=False)
    for batch in (edges[:1], edges):
        with torch.inference_mode():
            times = timings(partial(network, batch), 1, 3, 1)
        row(f"stock torch, {len(batch)} subject(s)", times, len(batch))
        times = timings(partial(model.run, batch[:, None].numpy()), 1, 3, 1)
        row(f"cortexserve, on its {model.describe()['path']} path", times, len(batch))
