"""Keeping a session's record as it decodes, and decoding a record again."""

import time
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from cortexserve.errors import ConflictError, InputError
from cortexserve.recording.record.events import Began, Bins, Calibrated, Event, Mask, Truth
from cortexserve.recording.record.reading import read_record
from cortexserve.recording.record.writer import File, Writer
from cortexserve.wire.decoding import CalibrationRequest, RecordStatus
from models.emg.calibration.files import Fit, dump_calibration, load_calibration
from models.emg.decoder import Calibration, Decoder
from models.emg.decoding import decode_alone, slices
from models.emg.state import State

# Sessions with no server share one writer for each folder.
_shared_writer = cache(Writer)


class Tape:
    """What one session tells the writer. Nothing here waits, or raises.

    A stream is one file. The next begins after a reset, or when the decoder, the units or the muscles change.
    """

    def __init__(self, writer: Writer, name: str) -> None:
        self.writer, self._name, self._lost_bins = writer, name, 0
        self._file: File | None = None
        self._decoder: Decoder | None = None
        self._fit: Fit | None = None
        # The calibration in force is written with the next bins, so that a session with none leaves no file.
        self._owed = True
        self._hidden: np.ndarray | None = None

    @classmethod
    def into(cls, folder: Path | str) -> "Tape":
        return cls(_shared_writer(Path(folder).expanduser().absolute()), "session")

    def changed(self, decoder: Decoder, fit: Fit | None, state: State | None, fades: bool) -> None:
        """The session has taken on this calibration."""
        self._decoder, self._fit = decoder, fit
        if state is None:
            self._file = None
            return
        began = _began(self._name, decoder, state.calibration)
        if not (state.trail and self._file and self._file.began == began):
            self._file, self._owed = File(began, self._name), True
        self._hidden, self._owed = state.hidden, self._owed or self.writer.is_full
        if not self._owed:
            self._add_calibration(fades, None)

    def add(self, start: int, counts: np.ndarray, emg: np.ndarray, state: State) -> None:
        """The session has decoded these bins, and is now in this state."""
        writer, file = self.writer, self._file
        assert file
        if writer.is_full:
            self._lost_bins += len(counts)
            writer.lost_bins += len(counts)
            self._owed, self._hidden = True, state.hidden
            return
        if self._owed:
            file.at, self._owed = time.time(), False
            self._add_calibration(False, self._hidden)
        writer.add(file, Bins(start, time.time(), counts.tobytes(), emg.tobytes()), counts.size + emg.nbytes)

    def hear(self, start: int, emg: np.ndarray) -> None:
        """The true EMG of decoded bins, in the output's columns."""
        if self._file and not self._owed and not self.writer.is_full:
            self.writer.add(self._file, Truth(start, time.time(), emg.astype("<f4").tobytes()), 4 * emg.size)

    def calibrated_on(self, decoder: Decoder, request: CalibrationRequest, fit: Fit) -> None:
        keep_calibration(self.writer, self._name, decoder, request, fit)

    def status(self) -> RecordStatus:
        path = self._file and self._file.path
        return RecordStatus(path.name if path else None, self._lost_bins, self.writer.problem())

    def _add_calibration(self, fades: bool, hidden: np.ndarray | None) -> None:
        assert self._file and self._decoder
        event = partial(_calibrated, self._decoder, self._fit, time.time(), fades, hidden)
        self.writer.add(self._file, event, _size(self._fit))


def keep_calibration(
    writer: Writer, name: str, decoder: Decoder, request: CalibrationRequest, fit: Fit
) -> None:
    """Write the bins that made `fit` as a record of their own, with a gap between its windows."""
    windows, now, start = request.windows, time.time(), 0
    if writer.is_full:
        writer.lost_bins += sum(len(window.spikes) for window in windows)
        return
    began = _began(name, decoder, fit.calibration)
    width = next((window.emg.shape[1] for window in windows if window.emg is not None), 0)
    choices: list[Sequence[str] | None] = [request.muscles, fit.calibration.emg_names, began.muscles]
    began.muscles = next((tuple(names) for names in choices if names and len(names) == width), ())
    began.unit_ids = tuple(request.unit_ids) if request.unit_ids else began.unit_ids
    file = File(began, f"{name}-calibration")
    writer.add(file, partial(_calibrated, decoder, fit, now, False, None), _size(fit))
    for window in windows:
        writer.add(file, Bins(start, now, window.spikes.astype(np.uint8).tobytes(), b""), window.spikes.size)
        if window.emg is not None and began.muscles:
            writer.add(file, Truth(start, now, window.emg.astype("<f4").tobytes()), 4 * window.emg.size)
        if window.mask is not None:
            writer.add(file, Mask(start, window.mask.astype(bool).tobytes()), window.mask.size)
        start += len(window.spikes) + 1


def reproduce(path: Path | str, decoder: Decoder) -> np.ndarray:
    """Decode a stream's record again, under the calibrations that it holds: a row for each of its bins."""
    record, parts = read_record(path), []
    if record.decoded is None:
        raise InputError(f"{path} holds the bins of a calibration, which were given no output.")
    if record.began.fingerprint != decoder.fingerprint:
        raise ConflictError(
            f"{path} was decoded by other weights, named {record.began.decoder}.", "wrong_model"
        )
    ends = [row for row, _ in record.calibrations[1:]] + [len(record.spikes)]
    state: State | None = None
    for (first, event), end in zip(record.calibrations, ends, strict=True):
        own = load_calibration(decoder, event.calibration).calibration if event.calibration else None
        calibration = own or decoder.uncalibrated
        assert calibration
        if state and event.fades:
            state.fade_to(calibration)
        else:
            state = State.fresh(decoder, calibration, own is not None, state)
        if event.hidden:
            state.hidden = np.frombuffer(event.hidden, "<f4").reshape(state.hidden.shape).copy()
        for bins in slices(end - first, decoder.slice_bins):
            counts = record.spikes[first:end][bins]
            step = decode_alone(decoder, calibration, state.hidden, counts)
            parts.append(state.take(first + bins.start, counts, step))
    return np.concatenate(parts)


def _began(name: str, decoder: Decoder, calibration: Calibration) -> Began:
    layout, ids = calibration.layout, calibration.layout.unit_ids
    if (columns := calibration.columns) is not None:
        known = dict(zip(columns.tolist(), ids or map(str, range(layout.units)), strict=True))
        ids = tuple(known.get(column, f"column {column}") for column in range(calibration.width))
    return Began(
        name, decoder.name, decoder.fingerprint, layout.bin_size_s, calibration.width, ids, layout.muscles
    )


def _calibrated(
    decoder: Decoder, fit: Fit | None, at: float, fades: bool, hidden: np.ndarray | None
) -> Event:
    if fit and fit.learned_bins:
        # One comes every few seconds, and its evidence, which decoding does not need, is most of its size.
        fit = fit.lean()
    state = None if hidden is None else hidden.astype("<f4").tobytes()
    return Calibrated(at, dump_calibration(decoder, fit) if fit else None, fades, state)


def _size(fit: Fit | None) -> int:
    """What waiting keeps in memory."""
    if fit is None:
        return 0
    evidence = fit.calibration.evidence
    return 2 * fit.calibration.readout.weights.nbytes + (evidence.axes.nbytes if evidence else 0)
