"""ezmsg-learn's adaptive regressor, with its default settings. It has no memory of its own, so it gets the
smoothed z-scores that `linear` reads."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from ezmsg.baseproc import SampleTriggerMessage
from ezmsg.learn.process.adaptive_linear_regressor import AdaptiveLinearRegressorTransformer
from ezmsg.util.messages.axisarray import AxisArray

from benchmarks.field.protocol import Contender, bins
from cortexserve.recording import Recording
from models.emg.decoders.linear import LinearDecoder
from models.emg.scaling import measure_units
from training.emg.data import layout_of


class Adaptive:
    """It takes `updates` steps on the calibration, each on a second's worth of bins drawn from it."""

    def __init__(self, part: Recording, updates: int) -> None:
        self.layout, self.bank = layout_of(part), LinearDecoder()
        self.scaling = self.bank.scaling(measure_units(part.spikes, part.bin_size_s))
        self.state = self.bank.start(self.layout)[None]
        self.low, self.high = part.emg.min(0), part.emg.max(0)
        self.regressor = AdaptiveLinearRegressorTransformer()
        features = self._features(part.spikes)
        for rows in np.random.default_rng(0).integers(len(part), size=(updates, bins(part, 1))):
            self.last = features[rows]
            self.learn(part.emg[rows])

    def _features(self, spikes: np.ndarray) -> np.ndarray:
        self.state, features, _ = self.bank.advance(self.state, self.scaling(spikes)[None], self.layout)
        return features[0].astype(float)

    def _message(self, data: np.ndarray, **attributes: object) -> AxisArray:
        axes = {"time": AxisArray.TimeAxis(fs=1 / self.layout.bin_size_s)}
        return AxisArray(data, ["time", "ch"], axes, attributes)

    def decode(self, spikes: np.ndarray) -> np.ndarray:
        self.last = self._features(spikes)
        return self.regressor(self._message(self.last)).data.clip(self.low, self.high)

    def learn(self, emg: np.ndarray) -> None:
        trigger = SampleTriggerMessage(timestamp=0.0, value=self._message(emg.astype(float)))
        self.regressor.partial_fit(self._message(self.last, trigger=trigger))


def adaptive(parts: Sequence[Recording], budget_s: float) -> Contender:
    """A training day gets about one pass over its bins, and a calibration two."""
    return Contender(lambda part: Adaptive(part, len(part) // bins(part, 1)), partial(Adaptive, updates=120))
