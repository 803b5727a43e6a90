"""A session's last bins, in and out. Feedback is scored against them, and they are kept in memory only."""

import math
import secrets
import time

import numpy as np

from cortexserve.wire import limits

# Feedback comes in pieces, so a piece's first bin is older than its last.
SPARE_S = 2.0
# So many bins before those that are learned from bring the decoder's state up to date.
LEAD_BINS = 64


class Trail:
    """Bin number n is in row n modulo the length, which grows with need. One never decoded has NaN for EMG.

    It holds the bins from `_first` to before `end`, up to `reach` of them and `LEAD_BINS` more.
    """

    __slots__ = ("_emg", "_first", "_grows_at", "_spikes", "began_at", "end", "reach", "unbroken_from")

    def __init__(self, start: int, width: int, muscles: int, bin_size_s: float) -> None:
        self.reach = max(limits.REPEAT_BINS, math.ceil((limits.FEEDBACK_S + SPARE_S) / bin_size_s))
        rows = 8 + secrets.randbelow(40)  # so that sessions which began together do not all grow in one bin
        self._spikes, self._emg = np.empty((rows, width), np.uint8), np.empty((rows, muscles), np.float32)
        self._first = self.end = self.unbroken_from = start
        self._grows_at: float = start + rows
        self.began_at = time.monotonic()

    def add(self, start: int, spikes: np.ndarray, emg: np.ndarray) -> None:
        end = start + len(spikes)
        if end > self._grows_at:
            # A session that goes on gets all its room at once.
            most = self.reach + LEAD_BINS
            self.resize(most if self.end > self._first else min(most, end - self._first))
        length = len(self._emg)
        if start == self.end == end - 1:
            self._spikes[start % length], self._emg[start % length], self.end = spikes, emg, end
            return
        if start != self.end:
            self._emg[np.arange(max(self.end, start - length), start) % length] = np.nan
            self.unbroken_from = start
        self.end = end
        rows = np.arange(max(start, end - length), end) % length
        self._spikes[rows], self._emg[rows] = spikes[-length:], emg[-length:]

    def between(self, first: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """The counts and the decoded EMG of these bins."""
        numbers, length = np.arange(first, end), len(self._emg)
        spikes, emg = self._spikes[numbers % length], self._emg[numbers % length]
        emg[numbers < max(self._first, self.end - length)] = np.nan
        spikes[np.isnan(emg[:, 0])] = 0
        return spikes, emg

    def resize(self, length: int) -> None:
        self._first = max(self._first, self.end - min(length, len(self._emg)))
        self._grows_at = self._first + length if length < self.reach + LEAD_BINS else math.inf
        numbers = np.arange(self._first, self.end)

        def moved(old: np.ndarray) -> np.ndarray:
            new = np.empty((length, old.shape[1]), old.dtype)  # zeros would touch every page now
            new[numbers % length] = old[numbers % len(old)]
            return new

        self._spikes, self._emg = moved(self._spikes), moved(self._emg)

    def trim(self) -> None:
        """Keep only the bins that a view shows, once it is too late for feedback."""
        if len(self._emg) > limits.RECENT_BINS:
            self.resize(limits.RECENT_BINS)
