"""The decoders alone on the CPU, with no server."""

from functools import partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.baselines import FRESH, in_onnx_runtime, stock_step
from benchmarks.inputs import Inputs
from benchmarks.stock import StockWindow, random_model
from benchmarks.table import heading, row, timings
from models.emg.decoders.loading import TrainedDecoder
from models.emg.session import Session, step_together

CPU = torch.device("cpu")


def steps(inputs: Inputs) -> None:
    spikes, threads = inputs.recording.spikes, torch.get_num_threads()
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

    heading(f"cortexfm, one window on {threads} cores")
    model, window = random_model("cortexfm"), torch.randn(1, 64, 64)
    stock, decoder = StockWindow(model.network).eval(), TrainedDecoder(model, CPU)
    with torch.inference_mode():
        row("stock torch", timings(partial(stock, window), 5))
    row("cortexserve", timings(partial(Session(decoder).step, spikes[0]), 5))
    row("ONNX Runtime", timings(partial(in_onnx_runtime(stock, (window,), threads), window.numpy()), 5))
