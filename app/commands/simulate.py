"""Write simulated recordings and a simulated cohort, to try things on."""

import json
import shlex
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from cortexserve.commandline import Parser, between, progress
from cortexserve.errors import InputError, LimitError

# The simulator holds several float64 tables of a day at once.
MAX_DAY_VALUES = 50_000_000


def add_options(parser: Parser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="where to write recordings/day1.npz, ... and cohort.npz")
    add("--days", type=between(0, 1000), default=3, help="days of one animal (3); 0 for none")
    add("--seconds", type=float, default=180.0, help="the length of each day (180)")
    add("--units", type=between(1, 1024), default=64, help="64 by default")
    add("--muscles", type=between(1, 128), default=16, help="16 by default")
    add("--bin-size-s", type=between(0.001, 1), default=0.02, help="0.02 by default")
    add("--subjects", type=between(0, 20_000), default=200, help="subjects in the cohort (200); 0 for none")
    add("--sites", type=between(1, 1000), default=4, help="4 by default")
    add("--subtypes", type=between(1, 100), default=1, help="1 by default")
    add("--seed", type=between(0), default=0, help="another seed is another animal and other subjects")
    parser.add_flag("--falcon", "write FALCON M1's NWB files instead, to rehearse a submission")
    parser.add_flag("--overwrite", "replace files of the same names")
    parser.add_json()


def run(options: Namespace) -> None:
    days = options.days or options.falcon
    if days and options.seconds / options.bin_size_s * (options.units + options.muscles) > MAX_DAY_VALUES:
        raise LimitError(f"A simulated day holds at most {MAX_DAY_VALUES:,} values: lower --seconds.")
    (_write_falcon if options.falcon else _write_days_and_cohort)(options)


def _write_falcon(options: Namespace) -> None:
    from cortexserve.simulate.falcon import DANDISET, write_dandiset, write_test_phase

    folder, seconds, seed = options.folder, options.seconds, options.seed
    if (options.units, options.muscles, options.bin_size_s) != (64, 16, 0.02) or not seconds >= 30:
        raise InputError("--falcon takes 64 units, 16 muscles, bins of 0.02 s, and at least 30 seconds.")
    # Even --overwrite must not cost anyone the real dandiset.
    note, private = folder / DANDISET / "SIMULATED", folder / "m1" / "eval"
    taken = next((path for path in (note.parent, private) if path.exists()), None)
    if taken and not (options.overwrite and note.exists()):
        remedy = ", or pass --overwrite" if note.exists() else ": it may hold real data"
        raise InputError(f"{taken} exists already. Choose another folder{remedy}.")
    note.parent.mkdir(parents=True, exist_ok=True)
    note.write_text("Written by `cortexserve simulate --falcon`. None of it is real data.\n", "utf-8")
    with progress("Simulating", None):
        short_s = min(16, seconds / 3)
        files = write_dandiset(
            folder, calibration_s=seconds, minival_s=short_s, held_out_s=min(90, seconds), seed=seed
        )
        files += write_test_phase(private, after_s=seconds, seconds=short_s, seed=seed)
    if options.json:
        print(json.dumps({"recordings": list(map(str, files)), "cohort": None}))
        return
    data, bundle = _quoted(note.parent), _quoted(folder / "bundle")
    print(f"{note.parent}: the dandiset's calibration and minival files\n{private}: the private split")
    print("\nAll of it is simulated. Try:")
    print(f"  python -m training.falcon bundle --decoder linear --data {data} --out {bundle}")
    print(f"  python -m training.falcon run --bundle {bundle} --data {_quoted(folder)} --phase test")


def _write_days_and_cohort(options: Namespace) -> None:
    from cortexserve.cohort import write_cohort
    from cortexserve.recording import write_recording
    from cortexserve.simulate.cohorts import simulate_cohort
    from cortexserve.simulate.recordings import simulate_recording

    folder, days, subjects, sites = options.folder, options.days, options.subjects, options.sites
    seconds, units, muscles, bin_size_s = options.seconds, options.units, options.muscles, options.bin_size_s
    recordings = [folder / "recordings" / f"day{day + 1}.npz" for day in range(days)]
    cohort = folder / "cohort.npz" if subjects else None
    paths = [*recordings, *([cohort] if cohort else [])]
    if not paths:
        raise InputError("With --days 0 and --subjects 0 there is nothing to write.")
    if not options.overwrite and (taken := next((path for path in paths if path.exists()), None)):
        raise InputError(f"{taken} exists already. Choose another folder, or pass --overwrite.")

    shape = {"seconds": seconds, "units": units, "muscles": muscles, "bin_size_s": bin_size_s}
    with progress("Simulating", len(paths)) as advance:
        for day, path in enumerate(recordings):
            write_recording(path, simulate_recording(**shape, day=day, seed=options.seed), overwrite=True)
            advance(1)
        if cohort:
            write_cohort(cohort, simulate_cohort(subjects, sites, options.seed, subtypes=options.subtypes))

    if options.json:
        print(json.dumps({"recordings": list(map(str, recordings)), "cohort": cohort and str(cohort)}))
        return
    for path in recordings:
        print(f"{path}: {seconds:g} s, {units} units, {muscles} muscles, bins of {bin_size_s * 1000:g} ms")
    if cohort:
        print(f"{cohort}: {subjects} subjects, {min(sites, subjects)} sites")
    print("\nAll of it is simulated. Try:")
    if recordings:
        print(f"  cortexserve replay {_quoted(recordings[0])}    # with `cortexserve serve` running")
    if cohort:
        print(f"  cortexserve cohort {_quoted(cohort)} --out {_quoted(folder / 'report')}")


def _quoted(path: Path) -> str:
    return subprocess.list2cmdline([path]) if sys.platform == "win32" else shlex.quote(str(path))
