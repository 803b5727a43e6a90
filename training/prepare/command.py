"""Turn NWB or MATLAB files into Zarr recordings of spikes and EMG, or connectome files into a cohort."""

from collections.abc import Sequence
from pathlib import Path

from cortexserve.commandline import Parser, between
from cortexserve.connectomes.options import add_reading_options


def make_parser() -> Parser:
    parser = Parser("python -m training.prepare", __doc__)
    add = parser.add_argument
    parser.add_paths("--data", "files, or folders of them at any depth")
    add("--out", type=Path, required=True, metavar="PATH", help="the folder to write, or a cohort's .npz")
    add = parser.add_argument_group("recordings of spikes and EMG").add_argument
    add("--spikes", metavar="FIELD", help="MATLAB: counts, rates in Hz, or each unit's spike times")
    add("--times", metavar="FIELD", help="MATLAB: the time of each row in seconds, or the bin size")
    add("--unit-ids", metavar="FIELD", help="MATLAB: a lasting name for each unit")
    add(
        "--emg",
        "--outputs",
        nargs="+",
        default=(),
        metavar="SERIES",
        help="the NWB series or container, or the MATLAB field, with the EMG, force or velocity",
    )
    add(
        "--emg-kind",
        choices=("auto", "raw", "envelope"),
        default="auto",
        help="auto (default) takes 150 samples a second or more as raw",
    )
    add("--bin-size", type=float, metavar="SECONDS", help="default: an envelope's own, or 0.02 for raw EMG")
    add("--muscle-names", nargs="+", default=(), metavar="NAME", help="a name for each column, or a field")
    add("--muscles", nargs="+", default=(), metavar="NAME", help="keep only these muscles, in this order")
    add("--format", choices=("zarr", "npz"), default="zarr", help="npz needs only NumPy to read")
    add("--overwrite", action="store_true", help="replace earlier results in --out")
    add = parser.add_argument_group("cohorts of connectomes").add_argument
    add("--cohort", action="store_true", help="build a cohort from --data, with any table that lies there")
    add(
        "--phenotype", type=Path, metavar="TABLE", help="build a cohort from --data and this CSV, TSV or xlsx"
    )
    add("--abide", action="store_true", help="download ABIDE I with nilearn")
    add("--abide-folder", type=Path, metavar="DIR", help="where the download is kept (default: nilearn's)")
    add("--abide-subjects", type=between(1), metavar="N", help="download only the first N subjects")
    add_reading_options(add)
    add("--strict", action="store_true", help="stop at an unreadable file instead of listing it")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    arguments = parser.parse_args(argv)
    if arguments.data is None and not arguments.abide:
        parser.error("the following arguments are required: --data")
    if arguments.cohort or arguments.phenotype or arguments.abide:
        from training.prepare.cohort import run
    else:
        from training.prepare.recordings import run
    run(arguments)
