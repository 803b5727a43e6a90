"""A session's record as arrays, and as a recording."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cortexserve.binning import check_size
from cortexserve.errors import InputError
from cortexserve.recording.record.events import Began, Bins, Calibrated, Mask, Truth, read_events

# A recording gives a gap its true length, up to this. A rig may skip any number of bins.
LONGEST_GAP_S = 60.0


@dataclass(frozen=True)
class Record:
    """One row for each bin that came: its number, its time in seconds since the epoch, its counts, the output
    that it was given, and the true EMG or NaN. A calibration's record has no output.

    `calibrations` pairs each with the row from which it was in force.
    """

    began: Began
    numbers: np.ndarray
    times: np.ndarray
    spikes: np.ndarray
    decoded: np.ndarray | None
    emg: np.ndarray
    mask: np.ndarray
    calibrations: list[tuple[int, Calibrated]]


def read_record(path: Path | str) -> Record:
    events = list(read_events(Path(path)))
    parts = [event for event in events if isinstance(event, Bins)]
    if not parts or not isinstance(began := events[0], Began):
        raise InputError("It holds no bins: the session ended before any reached the disk.", "empty_record")
    lengths, muscles = np.array([len(part.spikes) // began.units for part in parts]), len(began.muscles)
    rows, firsts = int(lengths.sum()), lengths.cumsum() - lengths
    numbers = np.arange(rows) + np.repeat([part.start for part in parts] - firsts, lengths)
    spikes = np.frombuffer(bytearray().join(part.spikes for part in parts), np.uint8).reshape(rows, -1)
    output = np.frombuffer(bytearray().join(part.decoded for part in parts), "<f4")
    emg, mask = np.full((rows, muscles), np.nan, np.float32), np.ones(rows, bool)

    def place(start: int, values: np.ndarray) -> tuple[slice, np.ndarray]:
        """The rows of those bins from `start` that are here, and their values."""
        held = slice(*numbers.searchsorted([start, start + len(values)]))
        return held, values[numbers[held] - start]

    calibrations, row = [], 0
    for event in events:
        match event:
            case Bins():
                row += len(event.spikes) // began.units
            case Calibrated():
                calibrations.append((row, event))
            case Mask():
                held, marks = place(event.start, np.frombuffer(event.marks, bool))
                mask[held] = marks
            case Truth():  # as in the session, a bin's first feedback is the one that counts
                held, truth = place(event.start, np.frombuffer(event.emg, "<f4").reshape(-1, muscles))
                np.copyto(emg[held], truth, where=np.isnan(emg[held]).all(axis=1, keepdims=True))
    times = np.repeat([part.time for part in parts], lengths)
    decoded = output.reshape(rows, muscles) if output.size else None
    return Record(began, numbers, times, spikes, decoded, emg, mask, calibrations)


def recording_arrays(path: Path) -> dict[str, Any]:
    """The arrays of a recording, in which each gap is an outage."""
    record = read_record(path)
    began = record.began
    steps = np.diff(record.numbers).clip(1, 1 + round(LONGEST_GAP_S / began.bin_size_s))
    rows = np.r_[0, steps.cumsum()]
    check_size(rows[-1], began.units + 8 * len(began.muscles))

    def spread(values: np.ndarray, filling: float) -> np.ndarray:
        whole = np.full((rows[-1] + 1, *values.shape[1:]), filling, values.dtype)
        whole[rows] = values
        return whole

    arrays = {
        "spikes": spread(record.spikes, 0),
        "emg": spread(record.emg, np.nan),
        "mask": spread(record.mask, False),
        "outage": spread(np.zeros(len(rows), bool), True),
        "muscles": began.muscles,
        "bin_size_s": began.bin_size_s,
        "unit_ids": began.unit_ids,
    }
    if record.decoded is None:
        return arrays
    return arrays | {"decoded": spread(record.decoded, np.nan), "decoded_by": began.decoder}
