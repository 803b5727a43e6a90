"""A recording: spike counts and EMG on one time axis, read from .npz, Zarr or NWB."""

from cortexserve.recording.arrays import Recording, match_names
from cortexserve.recording.nwb import NwbOptions
from cortexserve.recording.reader import read_recording, read_recordings, write_recording

__all__ = ["NwbOptions", "Recording", "match_names", "read_recording", "read_recordings", "write_recording"]
