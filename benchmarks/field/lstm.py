"""One layer of torch's LSTM, trained on all days together with dropout on its input and output."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.field.networks import NetworkDecoder, train_for
from benchmarks.field.protocol import Contender
from benchmarks.field.sessions import in_sessions
from cortexserve.recording import Recording
from models.emg.decoder import Layout
from training.emg.data import EmgData
from training.emg.objectives import squared_error

HIDDEN, DROPOUT, LEARNING_RATE = 256, 0.25, 3e-3
WINDOW, SETTLING, BATCH_SIZE = 96, 8, 32


class Lstm(nn.Module):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.lstm = nn.LSTM(layout.units, HIDDEN, batch_first=True)
        self.dropout, self.head = nn.Dropout(DROPOUT), nn.Linear(HIDDEN, len(layout.muscles))

    def forward(self, inputs: Tensor, state: tuple | None = None) -> tuple[tuple, Tensor, Tensor]:
        features, state = self.lstm(self.dropout(inputs), state)
        return state, features, self.head(self.dropout(features))


class LstmDecoder(NetworkDecoder):
    def __init__(self, network: Lstm, data: EmgData) -> None:
        super().__init__("lstm", data, "standard", HIDDEN)
        self.network = network

    def start(self, layout: Layout) -> np.ndarray:
        return np.zeros((2, HIDDEN), np.float32)

    @torch.inference_mode()
    def advance(self, states: np.ndarray, inputs: np.ndarray, layout: Layout) -> tuple[np.ndarray, ...]:
        before = torch.from_numpy(states).transpose(0, 1).contiguous().split(1)
        after, features, emg = self.network(torch.from_numpy(inputs), before)
        return torch.cat(after).transpose(0, 1).numpy(), features.numpy(), emg.numpy()


def lstm(parts: Sequence[Recording], budget_s: float) -> Contender:
    torch.manual_seed(0)
    data = EmgData(parts, "standard")
    network = Lstm(data.layout)

    def loss(ends: np.ndarray) -> Tensor:
        bins = torch.from_numpy(ends[:, None] - np.arange(WINDOW)[::-1])
        estimate, scored = network(data.inputs[bins])[2], bins[:, SETTLING:]
        return squared_error(estimate[:, SETTLING:], data.emg[scored], data.known[scored])

    optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE, weight_decay=0.1, fused=True)
    steps = train_for(budget_s, network, optimizer, loss, data.window_ends(WINDOW), BATCH_SIZE, hold=0.0)
    return in_sessions(LstmDecoder(network, data), f"{steps} steps")
