"""The decoders alone on the CPU, with no server."""

from functools import partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.baselines import FRESH, in_onnx_runtime, stock_step
from benchmarks.inputs import Inputs
from benchmarks.stock import M1, StockWindow, random_model
from benchmarks.table import heading, row, timings
from models.emg.decoders.loading import TrainedDecoder
from models.emg.decoding import decode, decode_batch

CPU = torch.device("cpu")


def steps(inputs: Inputs) -> None:
    spikes, threads = inputs.recording.spikes, torch.get_num_threads()
    heading("stream, one step on one core")
    decoder = TrainedDecoder(random_model("stream"), CPU)
    pooled, state = decoder.uncalibrated, decoder.start(M1)
    assert pooled
    with threadpool_limits(1):
        for title, in_onnx in (("stock torch", False), ("ONNX Runtime", True)):
            row(title, timings(partial(stock_step(in_onnx), spikes[:1].astype(np.float32), FRESH[None])))
        for sessions in (1, 256):
            batch = [pooled] * sessions, [state] * sessions, list(spikes[:sessions, None])
            title = f"cortexserve, {sessions} session(s), with scaling and readout"
            row(title, timings(partial(decode_batch, decoder, *batch)), sessions)

    heading(f"cortexfm, one window on {threads} cores")
    model, window = random_model("cortexfm"), torch.randn(1, 64, 64)
    stock, decoder = StockWindow(model.network).eval(), TrainedDecoder(model, CPU)
    pooled = decoder.uncalibrated
    with torch.inference_mode():
        row("stock torch", timings(partial(stock, window), 5))
    row("cortexserve", timings(partial(decode, decoder, pooled, spikes[:1]), 5))
    row("ONNX Runtime", timings(partial(in_onnx_runtime(stock, (window,), threads), window.numpy()), 5))
