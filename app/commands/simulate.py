"""`cortexserve simulate`."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from app.commands.output import JsonFlag, progress
from cortexserve.errors import InputError, LimitError

# The simulator holds several float64 tables of a day at once.
MAX_DAY_VALUES = 50_000_000


def simulate(
    folder: Annotated[Path, Argument(help="Where to write recordings/day1.npz, ... and cohort.npz.")],
    days: Annotated[int, Option(min=0, max=1000, help="Days of one animal; 0 for none.")] = 3,
    seconds: Annotated[float, Option(help="The length of each day.")] = 180.0,
    units: Annotated[int, Option(min=1, max=1024)] = 64,
    muscles: Annotated[int, Option(min=1, max=128)] = 16,
    bin_size_s: Annotated[float, Option(min=0.001, max=1)] = 0.02,
    subjects: Annotated[int, Option(min=0, max=20_000, help="Subjects in the cohort; 0 for none.")] = 200,
    sites: Annotated[int, Option(min=1, max=1000)] = 4,
    subtypes: Annotated[int, Option(min=1, max=100)] = 1,
    seed: Annotated[int, Option(min=0, help="Another seed is another animal and other subjects.")] = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files of the same names.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write simulated recordings and a simulated cohort, to try things on."""
    from cortexserve.cohort import write_cohort
    from cortexserve.recording import write_recording
    from cortexserve.simulate.cohorts import simulate_cohort
    from cortexserve.simulate.recordings import simulate_recording

    recordings = [folder / "recordings" / f"day{day + 1}.npz" for day in range(days)]
    cohort = folder / "cohort.npz" if subjects else None
    paths = [*recordings, *([cohort] if cohort else [])]
    if not paths:
        raise InputError("With --days 0 and --subjects 0 there is nothing to write.")
    if days and seconds / bin_size_s * (units + muscles) > MAX_DAY_VALUES:
        raise LimitError(f"A simulated day holds at most {MAX_DAY_VALUES:,} values: lower --seconds.")
    if not overwrite and (taken := next((path for path in paths if path.exists()), None)):
        raise InputError(f"{taken} exists already. Choose another folder, or pass --overwrite.")

    shape: dict[str, Any] = {"seconds": seconds, "units": units, "muscles": muscles, "bin_size_s": bin_size_s}
    with progress("Simulating", len(paths)) as advance:
        for day, path in enumerate(recordings):
            write_recording(path, simulate_recording(**shape, day=day, seed=seed), overwrite=True)
            advance(1)
        if cohort:
            write_cohort(cohort, simulate_cohort(subjects, sites, seed, subtypes=subtypes))

    if as_json:
        print(json.dumps({"recordings": list(map(str, recordings)), "cohort": cohort and str(cohort)}))
        return
    for path in recordings:
        print(f"{path}: {seconds:g} s, {units} units, {muscles} muscles, bins of {bin_size_s * 1000:g} ms")
    if cohort:
        print(f"{cohort}: {subjects} subjects, {min(sites, subjects)} sites")
    print("\nAll of it is simulated. Try:")
    if recordings:
        print(f"  cortexserve replay {shlex.quote(str(recordings[0]))}    # with `cortexserve serve` running")
    if cohort:
        print(f"  cortexserve cohort {shlex.quote(str(cohort))} --out {shlex.quote(str(folder / 'report'))}")
