"""Recognising the bins that a checkpoint was fitted on, in a file that may be renamed, converted or cut."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cortexserve.recording import Recording

# A landmark is the hash of this many bins' total counts, which no order of the units changes.
LANDMARK_BINS = 64
LANDMARK_EVERY = 400
# A flatter stretch, such as silence, could be found in another day too.
FEWEST_CHANGES = 16
_POWERS = np.cumprod(np.full(LANDMARK_BINS, 0x9E3779B97F4A7C15, np.uint64))


def fitted_entry(recording: Recording) -> dict[str, Any]:
    """A checkpoint's record of bins that it was fitted on. The landmarks count back from the last bin, so
    that an overlap with the very end is found."""
    landmarks = (_windows(recording)[::-LANDMARK_EVERY] @ _POWERS[: len(recording)]).astype(">u8")
    return {"name": recording.name, "bins": len(recording), "landmarks": landmarks.tobytes().hex()}


def fitted_bins(training: Mapping[str, Any], recording: Recording, stage: str | None = None) -> int:
    """The number of the recording's first bin after all that a checkpoint was fitted on in this stage."""
    windows, ends = _windows(recording), [0]
    hashes = windows @ _POWERS[: len(recording)]
    for entry in training.get("recordings", []):
        if entry.get("stage") != stage:
            continue
        # A stretch too short or flat to be searched for is still known where the file begins with it.
        if fitted_entry(recording[: entry["bins"]])["landmarks"] == entry["landmarks"]:
            ends.append(entry["bins"])
        landmarks = np.frombuffer(bytes.fromhex(entry["landmarks"]), ">u8").astype(np.uint64)
        for first in np.flatnonzero(np.isin(hashes, landmarks)):
            if np.count_nonzero(np.diff(windows[first])) >= FEWEST_CHANGES:
                from_end = np.flatnonzero(landmarks == hashes[first])[0] * LANDMARK_EVERY
                ends.append(int(first + windows.shape[1] + from_end))
    return max(ends)


def training_is_listed(training: Mapping[str, Any]) -> bool:
    """False for weights that were imported without their recordings, and for all that went on from them."""
    listed = any("stage" not in entry for entry in training.get("recordings", []))
    return listed and not training.get("unlisted_recordings")


def longer_copy(recording: Recording, recordings: Sequence[Recording]) -> Recording | None:
    """The longest recording with EMG that begins with this one, or the first of several, unless itself."""
    # The last bin of a file that was cut from another also takes the spikes on its closing edge.
    opening = recording.spikes[:-1]
    alike = [other for other in recordings if np.array_equal(other.spikes[: len(opening)], opening)]
    longest = max((other for other in alike if other.labelled), key=len, default=recording)
    return None if longest is recording else longest


def _windows(recording: Recording) -> np.ndarray:
    totals = recording.spikes.sum(axis=1, dtype=np.uint64)
    return sliding_window_view(totals, min(LANDMARK_BINS, len(totals)))
