"""The input adapter: a units × units matrix before the shared network, which follows units that change.

Matching finds, from the spikes alone, whose part each unit now plays. With EMG, descent then refines that.
"""

import numpy as np

from models.emg.calibration.bins import Bins
from models.emg.decoder import Adaptable
from models.emg.scores import standard

# The network runs on short windows side by side. The start of each, from a fresh state, is not scored.
WINDOW_S, SETTLING_S = 3.0, 0.4
# Matching takes so many rounds over at most so many bins, and hides one of `GROUPS` of the units at a time.
ROUNDS, GROUPS, MATCHED_BINS = 6, 4, 3000
# The log-odds that a unit has kept its part, against any one other part.
STAY = 5.0
# Neighbouring bins are not independent, so each counts for this much, and all for at most `COUNTED_BINS`.
BIN_WORTH, COUNTED_BINS = 0.2, 1200
# Adam's steps and their rates, for a unit's own part and for the others. The last half are averaged.
STEPS, BATCH_BINS, OWN_RATE, RATE = 80, 600, 2e-2, 1e-3
# The penalty on the change, for a minute of bins, and the share of the units that each window lacks.
PULL, DROPOUT = 0.15, 0.15
# Added to each muscle's share of unexplained variance, so that none takes over the fit.
LEAST_ERROR = 0.05


class Windows:
    """Scaled inputs and their EMG, to draw short windows from. The draws are seeded, so a fit repeats."""

    def __init__(self, inputs: np.ndarray, bins: Bins) -> None:
        bin_size_s = bins.layout.bin_size_s
        self.inputs, self.emg, self.live = inputs, bins.emg, bins.live
        self.length = min(len(inputs), max(8, round(WINDOW_S / bin_size_s)))
        self.settling = min(round(SETTLING_S / bin_size_s), self.length // 4)
        self.minutes = len(bins) * bin_size_s / 60
        self.random = np.random.default_rng(0)

    def tiled(self, most: int) -> np.ndarray:
        """Bin numbers (windows, length) that cover the live bins, or about `most` of them."""
        step = self.length - self.settling
        starts = np.arange(0, len(self.inputs) - self.length + 1, step)
        live = self.live[starts + self.length // 2]
        starts = starts[live] if live.any() else starts
        starts = starts[np.linspace(0, len(starts) - 1, min(len(starts), max(1, most // step))).astype(int)]
        return starts[:, None] + np.arange(self.length)

    def drawn(self, bins: int, among: np.ndarray) -> np.ndarray:
        """Bin numbers (windows, length) of random windows, each about one of the bins `among`."""
        middles = self.random.choice(among, max(1, bins // self.length))
        starts = (middles - self.length // 2).clip(0, len(self.inputs) - self.length)
        return starts[:, None] + np.arange(self.length)


def match_units(network: Adaptable, windows: Windows, before: np.ndarray | None = None) -> np.ndarray:
    """The adapter that gives each unit the parts which its firing fits. `before` says what the parts are.

    With a unit hidden, the network still says how each part should fire next, from the other units. A
    changed unit so finds the part with its new tuning, which sharpens the next round for the rest.
    """
    inputs, units = windows.inputs[windows.tiled(MATCHED_BINS)], windows.inputs.shape[1]
    shares = np.eye(units, dtype=np.float32)
    before = shares if before is None else before
    seen = inputs[:, windows.settling + 1 :].reshape(-1, units)
    seen = seen - seen.mean(axis=0)
    worth = BIN_WORTH * min(1, COUNTED_BINS / len(seen)) / (seen.var(axis=0)[:, None] + 0.05)
    products, squares = np.zeros((2, units, units))
    for number in range(ROUNDS):
        for hidden in np.array_split(windows.random.permutation(units), GROUPS):
            mix = shares @ before * (GROUPS / (GROUPS - 1))
            mix[hidden] = 0
            features = network.trace(inputs @ mix).features[:, windows.settling : -1]
            expected = network.next_inputs(features.reshape(len(seen), -1)) @ before.T
            expected -= expected.mean(axis=0)
            newness = 0.5 if number else 1
            products[hidden] += newness * (seen[:, hidden].T @ expected - products[hidden])
            squares[hidden] += newness * ((expected**2).sum(axis=0) - squares[hidden])
        # A network that cannot foretell these units at all must move none.
        trust = np.clip(2 * np.vdot(shares, products) / (np.vdot(shares, squares) + 1e-9), 0, 1)
        shares = _balanced(worth * trust * (products - trust * squares / 2) + STAY * np.eye(units))
    return shares @ before


def _balanced(scores: np.ndarray) -> np.ndarray:
    """Odds from log-odds, scaled until each unit has one whole part and each part one whole unit."""
    shares = np.exp(scores - scores.max(axis=1, keepdims=True)) + 1e-30
    for _ in range(30):
        shares /= shares.sum(axis=0)
        shares /= shares.sum(axis=1, keepdims=True)
    # Products of numbers near float32's least are very slow.
    return np.where(shares > 1e-6, shares, 0).astype(np.float32)


def refine(network: Adaptable, windows: Windows, start: np.ndarray) -> np.ndarray:
    """Descend on the error of the network's own prediction, held near `start`."""
    assert windows.emg is not None
    known, emg = np.isfinite(windows.emg), standard(windows.emg)
    among = np.flatnonzero(known.any(axis=1))
    change, first, second, average = np.zeros((4, *start.shape), np.float32)
    rates = (RATE + (OWN_RATE - RATE) * start.clip(0, 1)).astype(np.float32)
    pull = np.float32(PULL / max(1, windows.minutes) ** 0.5)
    for step in range(1, STEPS + 1):
        rows = windows.drawn(BATCH_BINS, among)
        kept = windows.random.random((len(rows), 1, len(start)), np.float32) >= DROPOUT
        inputs = windows.inputs[rows] * (kept / np.float32(1 - DROPOUT))
        trace = network.trace(inputs @ (start + change))
        scored = known[rows]
        scored[:, : windows.settling] = False
        by_inputs = trace.back(_by_prediction(trace.prediction, emg[rows], scored))
        gradient = np.tensordot(inputs, by_inputs, ((0, 1), (0, 1))) + pull * change
        first += 0.1 * (gradient - first)
        second += 0.01 * (gradient**2 - second)
        change -= rates * (first / (1 - 0.9**step)) / (np.sqrt(second / (1 - 0.99**step)) + 1e-8)
        average += (change - average) / max(1, step - STEPS // 2)
    return start + average


def _by_prediction(prediction: np.ndarray, emg: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """The gradient of the mean log of the error that is left after each muscle's best gain and offset.

    So a muscle counts for as much as it can be told from noise, and clean labels move the adapter further.
    """
    weights = scored.astype(np.float32)
    counts = np.maximum(weights.sum(axis=(0, 1)), 1)
    own, labels = (
        (part - (part * weights).sum(axis=(0, 1)) / counts) * weights for part in (prediction, emg)
    )
    gain = np.maximum((own * labels).sum(axis=(0, 1)), 0) / ((own**2).sum(axis=(0, 1)) + 1e-6)
    residual = gain * own - labels
    return 2 * gain * residual / ((residual**2).sum(axis=(0, 1)) / counts + LEAST_ERROR) / counts.sum()
