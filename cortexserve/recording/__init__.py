"""A recording: spike counts and EMG on one time axis, from .npz, Zarr, NWB, MATLAB or a session's record."""

from cortexserve.recording.arrays import Recording, match_names
from cortexserve.recording.files import Fields
from cortexserve.recording.reader import read_recording, read_recordings, write_recording

__all__ = ["Fields", "Recording", "match_names", "read_recording", "read_recordings", "write_recording"]
