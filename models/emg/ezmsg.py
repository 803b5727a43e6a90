"""A session as a unit of an ezmsg graph. It needs the extra `ezmsg`."""

import logging
import math
from collections.abc import AsyncGenerator
from pathlib import Path

import ezmsg.core as ez
import numpy as np
from ezmsg.util.messages.axisarray import AxisArray

from cortexserve.counts import MAX_COUNT, as_counts, spikes_per_value
from cortexserve.errors import ConflictError, InputError
from models.emg.decoders.loading import load_decoder
from models.emg.session import Session

# Sources stamp their messages by a clock that is being corrected, so less than this many bins is jitter.
GAP_BINS = 0.75
# Blackrock's spike source gives a channel its unsorted spikes, five sorted units, and then noise.
SORTS = 6

logger = logging.getLogger(__name__)


class Binner:
    """Sums a stream of counts, spike events or rates in Hz into bins of the model's size."""

    def __init__(self, bin_size_s: float) -> None:
        self._bin_size_s, self._due_s = bin_size_s, math.nan
        self._scale: float | None = None
        self._partial: np.ndarray | int = 0
        self._held = 0

    def add(self, message: AxisArray) -> tuple[np.ndarray, float, int]:
        """The bins that this completes, the time at which they begin, and the bins lost before them."""
        values, step, began_s = _samples(message)
        factor = round(self._bin_size_s / step)
        if factor < 1 or not math.isclose(factor * step, self._bin_size_s, rel_tol=1e-3):
            raise InputError(
                f"The model takes bins of {self._bin_size_s * 1000:g} ms, which is not a whole number of the "
                f"stream's steps of {step * 1000:g} ms. Bin, or calibrate, at a size that fits."
            )
        if self._scale is None and values.any():
            self._scale = spikes_per_value(values, step, "The stream")
        counts = as_counts((values * self._scale).round() if self._scale not in (None, 1) else values)
        late_s, lost = began_s - self._due_s, 0
        if abs(late_s) > GAP_BINS * self._bin_size_s:
            lost = max(0, round((late_s + self._held * step) / self._bin_size_s))
            self._partial = self._held = 0
        self._due_s, first_s = began_s + len(counts) * step, began_s - self._held * step
        sums = np.add.reduceat(counts, [0, *range(factor - self._held, len(counts), factor)], dtype=np.int64)
        sums[0] += self._partial
        whole, self._held = divmod(self._held + len(counts), factor)
        self._partial = sums[whole] if self._held else 0
        return sums[:whole].clip(max=MAX_COUNT).astype(np.uint8), first_s, lost


def _samples(message: AxisArray) -> tuple[np.ndarray, float, float]:
    """The values (time, channels), their step, and the time of the first."""
    axis = message.axes.get("time")
    if not isinstance(axis, AxisArray.LinearAxis) or not axis.gain > 0 or "time" not in message.dims:
        raise InputError("Each message needs an axis named time with a regular step: AxisArray.TimeAxis(fs).")
    values = message.data.todense() if hasattr(message.data, "todense") else np.asarray(message.data)
    if message.dims == ["time", "ch", "unit"]:
        values = values[:, :, :SORTS].sum(axis=2)
    elif values.ndim != 2:
        raise InputError(f"Each message must be time × channels, not {' × '.join(message.dims)}.")
    values = values if message.dims[0] == "time" else values.T
    return values.view(np.uint8) if values.dtype == bool else values, axis.gain, axis.offset


class DecoderSettings(ez.Settings):
    """`decoder` is as for `load_decoder`, and `calibration` a file from `export_calibration`.

    With `learn` the readout follows the feedback. `record` is a folder in which to keep the session.
    """

    decoder: str
    calibration: Path | str
    device: str = "auto"
    reuse: bool = False
    learn: bool = False
    record: Path | str | None = None


class DecoderState(ez.State):
    session: Session
    binner: Binner
    channels: AxisArray.CoordinateAxis
    r2_live: float | None = None
    # The number and the time of the last output's first bin.
    last: tuple[int, float] | None = None


class DecoderUnit(ez.Unit):
    """Spikes in, and EMG out as time × muscles. Its `attrs` have `start`, `drift` and `r2_live`.

    Feedback is the true EMG of decoded bins, shaped and timed like the output.
    """

    SETTINGS = DecoderSettings
    STATE = DecoderState

    INPUT_SIGNAL = ez.InputStream(AxisArray)
    INPUT_FEEDBACK = ez.InputStream(AxisArray)
    OUTPUT_SIGNAL = ez.OutputStream(AxisArray)

    async def initialize(self) -> None:
        settings = self.SETTINGS
        session = Session(
            load_decoder(settings.decoder, settings.device), reuse=settings.reuse, record=settings.record
        )
        session.import_calibration(settings.calibration)
        session.check_footing(settings.reuse, uncalibrated=False)
        self.STATE.session, self.STATE.binner = session, Binner(session.bin_size_s)
        self.STATE.channels = AxisArray.CoordinateAxis(data=np.array(session.muscles), dims=["ch"])

    async def shutdown(self) -> None:
        if session := getattr(self.STATE, "session", None):
            session.close()

    @ez.subscriber(INPUT_FEEDBACK)
    async def on_feedback(self, message: AxisArray) -> None:
        if self.STATE.last is None or not message.data.size:
            return
        session, (start, first_s) = self.STATE.session, self.STATE.last
        emg, step, began_s = _samples(message)
        if not math.isclose(step, session.bin_size_s, rel_tol=1e-3):
            raise InputError(f"Feedback must come in the model's bins of {session.bin_size_s * 1000:g} ms.")
        first = start + round((began_s - first_s) / step)
        try:
            if first + len(emg) > 0:
                report = session.feedback(emg[max(0, -first) :], max(0, first), learn=self.SETTINGS.learn)
                self.STATE.r2_live = report.r2_live
        except ConflictError as error:  # too early or too late, which must not stop the decoding
            logger.warning("Feedback was left out: %s", error)

    @ez.subscriber(INPUT_SIGNAL)
    @ez.publisher(OUTPUT_SIGNAL)
    async def on_spikes(self, message: AxisArray) -> AsyncGenerator:
        if not message.data.size:
            return
        session = self.STATE.session
        counts, first_s, lost = self.STATE.binner.add(message)
        if lost:
            logger.warning("The stream has a gap: %d bins were missed.", lost)
            session.skip(lost)
        if not len(counts):
            return
        start, emg = session.next, session.step(counts)
        axes = {"time": AxisArray.TimeAxis(1 / session.bin_size_s, first_s), "ch": self.STATE.channels}
        attrs = {"start": start, "drift": session.drift, "r2_live": self.STATE.r2_live}
        self.STATE.last = start, first_s
        yield self.OUTPUT_SIGNAL, AxisArray(emg, ["time", "ch"], axes, attrs, message.key)
