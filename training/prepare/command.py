"""Turn NWB files into compressed Zarr recordings of spikes and EMG, or connectome files into a cohort."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import track

from cortexserve.errors import InputError
from cortexserve.recording import Recording, read_recordings, write_recording
from cortexserve.recording.files import find_recordings
from cortexserve.recording.nwb import NwbOptions
from training.core import options as command
from training.prepare import cohort as prepare_cohort


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m training.prepare", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, nargs="+", metavar="PATH", help="files, or folders of them at any depth")
    add("--out", type=Path, required=True, metavar="PATH", help="the folder to write, or a cohort's .npz")
    add = parser.add_argument_group("recordings of spikes and EMG").add_argument
    add("--emg", nargs="+", default=(), metavar="SERIES", help="the NWB series, or container, with the EMG")
    add(
        "--emg-kind",
        choices=("auto", "raw", "envelope"),
        default="auto",
        help="auto (default) takes 150 samples a second or more as raw",
    )
    add("--bin-size", type=float, metavar="SECONDS", help="default: an envelope's own, or 0.02 for raw EMG")
    add("--muscle-names", nargs="+", default=(), metavar="NAME", help="a name for each of the EMG's columns")
    add("--muscles", nargs="+", default=(), metavar="NAME", help="keep only these muscles, in this order")
    add("--format", choices=("zarr", "npz"), default="zarr", help="npz needs only NumPy to read")
    add("--overwrite", action="store_true", help="replace earlier results in --out")
    prepare_cohort.add_arguments(parser)
    return parser


def prepare_recordings(arguments: argparse.Namespace) -> None:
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
        progress=_with_bar,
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


def _with_bar(files: list[Path]) -> Iterable[Path]:
    console = Console(stderr=True)
    return track(files, "Reading", console=console, transient=True, disable=not console.is_terminal)


def _summary(recording: Recording) -> str:
    return (
        f"{len(recording):,} bins of {recording.bin_size_s * 1000:g} ms, {recording.mask.mean():.0%} in the "
        f"mask; {recording.spikes.shape[1]} units, {(~recording.spikes.any(axis=0)).sum()} silent; "
        f"{len(recording.muscles)} muscles, {np.isnan(recording.emg).mean():.1%} missing"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    arguments = parser.parse_args(argv)
    if arguments.data is None and not arguments.abide:
        parser.error("the following arguments are required: --data")
    if arguments.cohort or arguments.phenotype or arguments.abide:
        prepare_cohort.run(arguments)
    else:
        prepare_recordings(arguments)


if __name__ == "__main__":
    command.run(main)
