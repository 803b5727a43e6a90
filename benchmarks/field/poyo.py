"""POYO from torch-brain, with the sizes, optimiser and schedule of its repository's `poyo_1.3M` example.

The recordings hold counts, so each spike is put at the middle of its bin. A channel keeps one embedding on
all days, which spares POYO from finding the units again. As in its own evaluation, a whole window is
decoded at once, so a bin's output sees up to a second of later spikes.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch_brain.models.poyo import POYO, create_linspace_latent_tokens, create_start_end_unit_tokens
from torch_optimizer import Lamb

from benchmarks.field.networks import NetworkDecoder, autocast, train_for
from benchmarks.field.protocol import Contender, bins
from benchmarks.field.sessions import in_sessions
from cortexserve.recording import Recording
from models.emg.decoder import Layout
from training.emg.data import EmgData
from training.emg.objectives import squared_error

SIZES = {"sequence_length": 1.0, "latent_step": 0.125, "num_latents_per_step": 16, "dim": 64, "depth": 6}
SIZES |= {"cross_heads": 2, "self_heads": 8, "ffn_dropout": 0.2, "lin_dropout": 0.4, "atn_dropout": 0.2}
# The example's rate, which is for 128 windows. Batches so large would allow a few dozen steps on a CPU.
LEARNING_RATE, BATCH_SIZE = 4e-3, 4


class PoyoDecoder(NetworkDecoder):
    """Its state is the bins before, and its features are what its own readout reads."""

    def __init__(self, data: EmgData, window: int) -> None:
        super().__init__("poyo", data, "none", SIZES["dim"])
        layout, self.window = data.layout, window
        self.network = POYO(dim_out=len(layout.muscles), **SIZES)
        names = [str(unit) for unit in range(layout.units)]
        self.network.unit_emb.initialize_vocab(names)
        self.network.session_emb.initialize_vocab(["array"])
        self.network.readout.register_forward_pre_hook(lambda _, given: setattr(self, "features", given[0]))
        self.unit_index = torch.tensor(self.network.unit_emb.tokenizer(names))
        self.times = (torch.arange(window) + 0.5) * layout.bin_size_s
        self.edges = [torch.tensor(part) for part in create_start_end_unit_tokens(names, 0.0, 1.0)]
        latents = create_linspace_latent_tokens(0.0, 1.0, SIZES["latent_step"], SIZES["num_latents_per_step"])
        self.latents = [torch.tensor(part) for part in latents]

    def _tokens(self, counts: Tensor) -> list[Tensor]:
        cells = torch.repeat_interleave(counts.flatten().long())
        spikes = torch.zeros_like(cells), cells % counts.shape[1], self.times[cells // counts.shape[1]]
        kinds, units, times = (torch.cat(pair) for pair in zip(self.edges, spikes, strict=True))
        return [kinds, self.unit_index[units], times.float(), torch.ones(len(kinds), dtype=torch.bool)]

    def run(self, windows: Tensor) -> Tensor:
        """Counts (batch, window, units) to EMG (batch, window, muscles)."""
        columns = zip(*map(self._tokens, windows), strict=True)
        kinds, units, times, mask = (pad_sequence(list(column), batch_first=True) for column in columns)
        batch = len(windows)
        return self.network(
            input_unit_index=units,
            input_timestamps=times,
            input_token_type=kinds,
            input_mask=mask,
            latent_index=self.latents[0].expand(batch, -1),
            latent_timestamps=self.latents[1].float().expand(batch, -1),
            session_index=torch.full((batch,), self.network.session_emb.tokenizer("array")),
            output_timestamps=self.times.expand(batch, -1),
        )

    def start(self, layout: Layout) -> np.ndarray:
        return np.zeros((self.window, layout.units), np.float32)

    @torch.no_grad()
    def advance(self, states: np.ndarray, inputs: np.ndarray, layout: Layout) -> tuple[np.ndarray, ...]:
        (before,), (counts,) = states, inputs
        history = np.concatenate([before, counts])
        windows = torch.tensor(history[-len(counts) // self.window * self.window :])
        with autocast():
            emg = self.run(windows.unflatten(0, (-1, self.window)))
        outputs = (part.flatten(0, 1)[None, -len(counts) :].float().numpy() for part in (self.features, emg))
        return history[None, -self.window :], *outputs


def poyo(parts: Sequence[Recording], budget_s: float) -> Contender:
    torch.manual_seed(0)
    data, window = EmgData(parts, "standard"), bins(parts[0], 1.0)
    decoder = PoyoDecoder(data, window)

    def loss(ends: np.ndarray) -> Tensor:
        chosen = torch.from_numpy(ends[:, None] - np.arange(window)[::-1])
        return squared_error(decoder.run(data.counts[chosen]), data.emg[chosen], data.known[chosen])

    optimizer = Lamb(decoder.network.parameters(), LEARNING_RATE, weight_decay=1e-4)
    steps = train_for(budget_s, decoder.network, optimizer, loss, data.window_ends(window), BATCH_SIZE, 0.5)
    epochs = steps * BATCH_SIZE * window / len(data.counts)
    return in_sessions(decoder, f"{steps} steps, {epochs:.2f} epochs")
