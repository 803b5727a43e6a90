"""Converting recordings of spikes and EMG to Zarr or .npz."""

import argparse
from pathlib import Path

import numpy as np

from cortexserve.commandline import track
from cortexserve.errors import InputError
from cortexserve.recording import Recording, read_recordings, write_recording
from cortexserve.recording.files import find_recordings
from cortexserve.recording.nwb import NwbOptions


def run(arguments: argparse.Namespace) -> None:
    """Read and check every input before writing anything, so that a refusal leaves no partial set."""
    out, suffix = arguments.out, f".{arguments.format}"
    if out.is_file() or out.suffix.lower() in (".zarr", ".npz"):
        raise InputError(
            f"--out must be a folder, which gets one {suffix} for each recording. "
            "For connectomes, pass --phenotype or --cohort."
        )
    files = _inputs(arguments.data, out, suffix)
    recordings = read_recordings(
        files,
        bin_size_s=arguments.bin_size,
        nwb=NwbOptions(tuple(arguments.emg), arguments.emg_kind, tuple(arguments.muscle_names)),
        muscles=arguments.muscles,
        progress=lambda files: track(files, "Reading"),
    )
    targets = [out / f"{recording.name}{suffix}" for recording in recordings]
    for target in filter(Path.exists, targets):
        if any(target.samefile(file) for file in files):
            raise InputError(f"{target} is one of the inputs. Choose another folder for --out.")
        if not arguments.overwrite:
            raise InputError(f"{target} exists already. Choose another --out, or pass --overwrite.")
    for target, recording in zip(targets, recordings, strict=True):
        write_recording(target, recording, overwrite=arguments.overwrite)
        print(f"{target}: {_summary(recording)}")
    print(f"Muscles: {', '.join(recordings[0].muscles)}")


def _inputs(paths: list[Path], out: Path, suffix: str) -> list[Path]:
    """The recordings under `paths`, without an earlier run's results where `out` lies inside one of them."""
    return [
        file
        for path in paths
        for file in find_recordings([path])
        if path.resolve() not in out.resolve().parents
        or (file.parent.resolve(), file.suffix) != (out.resolve(), suffix)
    ]


def _summary(recording: Recording) -> str:
    return (
        f"{len(recording):,} bins of {recording.bin_size_s * 1000:g} ms, {recording.mask.mean():.0%} in the "
        f"mask; {recording.spikes.shape[1]} units, {(~recording.spikes.any(axis=0)).sum()} silent; "
        f"{len(recording.muscles)} muscles, {np.isnan(recording.emg).mean():.1%} missing"
    )
