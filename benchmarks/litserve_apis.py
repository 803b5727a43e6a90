"""LitServe's side of the baseline. Its workers import these classes by name."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from litserve import LitAPI

from benchmarks.baselines import FRESH, stock_step


class Decode(LitAPI):
    def setup(self, device: str) -> None:
        torch.set_num_threads(1)
        self.step, self.states = stock_step(in_onnx=False), defaultdict(lambda: FRESH)

    def predict(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        names = [request["session_id"] for request in requests]
        counts = np.array([request["spikes"][0] for request in requests], np.float32)
        emg, states = self.step(counts, np.array([self.states[name] for name in names]))
        self.states.update(zip(names, states, strict=True))
        return [{"emg": [row]} for row in emg.tolist()]


class Empty(LitAPI):
    def predict(self, request: Any) -> dict[str, bool]:
        return {"ok": True}
