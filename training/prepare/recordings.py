"""Converting recordings of spikes and EMG to Zarr or .npz."""

import argparse
from pathlib import Path

import numpy as np

from cortexserve.commandline import check_outputs, track
from cortexserve.errors import InputError
from cortexserve.recording import Fields, Recording, read_recordings, write_recording
from cortexserve.recording.files import find_recordings


def run(arguments: argparse.Namespace) -> None:
    """Read and check every input before writing anything, so that a refusal leaves no partial set."""
    out, suffix = arguments.out, f".{arguments.format}"
    if out.is_file() or out.suffix.lower() in (".zarr", ".npz"):
        raise InputError(
            f"--out must be a folder, which gets one {suffix} for each recording. "
            "For connectomes, pass --phenotype or --cohort."
        )
    outputs = tuple(arguments.emg), arguments.emg_kind, tuple(arguments.muscle_names)
    fields = Fields(*outputs, arguments.spikes, arguments.times, arguments.unit_ids)
    files = _inputs(arguments.data, out, suffix, matlab=bool(fields.spikes))
    recordings = read_recordings(
        files,
        bin_size_s=arguments.bin_size,
        fields=fields,
        muscles=arguments.muscles,
        progress=lambda files: track(files, "Reading"),
    )
    targets = [out / f"{recording.name}{suffix}" for recording in recordings]
    check_outputs(targets, files, arguments.overwrite)
    for target, recording in zip(targets, recordings, strict=True):
        write_recording(target, recording, overwrite=arguments.overwrite)
        print(f"{target}: {_summary(recording)}")
    print(f"Muscles: {', '.join(recordings[0].muscles) or 'none'}")


def _inputs(paths: list[Path], out: Path, suffix: str, matlab: bool) -> list[Path]:
    """The recordings under `paths`, without an earlier run's results where `out` lies inside one of them."""
    return [
        file
        for path in paths
        for file in find_recordings([path], matlab=matlab)
        if path.resolve() not in out.resolve().parents
        or (file.parent.resolve(), file.suffix) != (out.resolve(), suffix)
    ]


def _summary(recording: Recording) -> str:
    known = np.isfinite(recording.emg)
    own, lost_s = known.any(axis=0), (~recording.observed).sum() * recording.bin_size_s
    return (
        f"{len(recording):,} bins of {recording.bin_size_s * 1000:g} ms, "
        f"{recording.mask.mean():.0%} in the mask"
        + (f", {lost_s:g} s not recorded" if lost_s else "")
        + f"; {recording.spikes.shape[1]} units, {(~recording.spikes.any(axis=0)).sum()} silent; "
        + (f"{own.sum()} muscles, {1 - known[:, own].mean():.1%} missing" if own.any() else "no EMG")
    )
