"""The stock ways to serve `stream`: python -m benchmarks.baselines fastapi|onnx|litserve PORT."""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import uvicorn
from fastapi import FastAPI, WebSocket
from pydantic import BaseModel
from torch import Tensor, nn

from benchmarks.stock import StockStep, random_model
from models.emg.decoders.stream import StreamSizes

FRESH = np.zeros((StreamSizes.layers, StreamSizes.hidden), np.float32)


class Bins(BaseModel):
    spikes: list[list[int]]


def in_onnx_runtime(module: nn.Module, example: tuple[Tensor, ...], threads: int) -> Callable[..., list[Any]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(module.eval(), example, Path(folder) / "model.onnx", verbose=False)
        session = onnxruntime.InferenceSession(Path(folder) / "model.onnx", options)
    names = [entry.name for entry in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def stock_step(in_onnx: bool) -> Callable[..., Any]:
    """Counts and states to EMG and states, as arrays."""
    module = StockStep(random_model("stream"))
    if in_onnx:
        return in_onnx_runtime(module, (torch.ones(1, 64), torch.from_numpy(FRESH)[None]), threads=1)

    @torch.inference_mode()
    def step(*arrays: np.ndarray) -> list[np.ndarray]:
        return [part.numpy() for part in module(*map(torch.from_numpy, arrays))]

    return step


def serve_fastapi(port: int, in_onnx: bool) -> None:
    """As fast as a plain app gets: on the event loop, with one thread and no access log."""
    app, step, states = FastAPI(), stock_step(in_onnx), defaultdict(lambda: FRESH[None])

    @app.post("/empty")
    async def empty() -> dict[str, bool]:
        return {"ok": True}

    @app.websocket("/empty")
    async def echo(socket: WebSocket) -> None:
        await socket.accept()
        await socket.send_text("{}")
        async for frame in socket.iter_bytes():
            await socket.send_bytes(frame)

    @app.websocket("/decode/stream")
    async def decode_frames(socket: WebSocket, session_id: str) -> None:
        await socket.accept()
        await socket.send_text("{}")
        async for frame in socket.iter_bytes():
            counts = np.frombuffer(frame, np.uint8, offset=8).astype(np.float32)
            emg, states[session_id] = step(counts[None], states[session_id])
            await socket.send_bytes(frame[:8] + emg.tobytes())

    @app.post("/decode")
    async def decode(session_id: str, body: Bins) -> dict[str, list[list[float]]]:
        rows = []
        for counts in np.array(body.spikes, np.float32):
            emg, states[session_id] = step(counts[None], states[session_id])
            rows.append(emg[0].tolist())
        return {"emg": rows}

    uvicorn.run(app, port=port, log_level="warning", timeout_keep_alive=75)


def serve_litserve(port: int) -> None:
    import litserve

    from benchmarks.litserve_apis import Decode, Empty

    apis = [Decode(max_batch_size=256, batch_timeout=0.0, api_path="/decode"), Empty(api_path="/empty")]
    server = litserve.LitServer(apis, accelerator="cpu")
    server.run(host="127.0.0.1", port=port, log_level="warning", generate_client_file=False)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1] == "litserve":
        serve_litserve(int(sys.argv[2]))
    else:
        serve_fastapi(int(sys.argv[2]), sys.argv[1] == "onnx")
