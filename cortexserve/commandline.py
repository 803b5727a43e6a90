"""What every command shares: its parser, its progress bar, and how it fails.

Results go to stdout; progress, warnings and errors go to stderr. A command imports torch and the like only
once its options are parsed, so that `--help` and a mistyped option are answered at once.
"""

import argparse
import glob
import io
import json
import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from cortexserve.errors import CortexServeError, InputError, as_flag

if TYPE_CHECKING:
    from rich.progress import Progress

Item = TypeVar("Item")
Number = TypeVar("Number", int, float)

USAGE = "usage"


class Parser(argparse.ArgumentParser):
    """Raises where argparse exits, and takes no abbreviations, which a new option could make ambiguous."""

    def __init__(self, prog: str, description: str | None = None, **more: Any) -> None:
        super().__init__(prog, description=description, allow_abbrev=False, **more)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see --help)", USAGE)

    def add_paths(self, name: str, help: str, **more: Any) -> None:
        self.add_argument(name, nargs="+", action=_Paths, metavar="PATH", help=help, **more)

    def add_flag(self, name: str, help: str) -> None:
        self.add_argument(name, action="store_true", help=help)

    def add_device(self) -> None:
        self.add_argument("--device", default="auto", help="auto (default), cpu or cuda[:N]")

    def add_json(self) -> None:
        self.add_flag("--json", "print the result as JSON")

    def add_study(self) -> None:
        """What to predict from connectomes, what to adjust for, and whom to leave out."""
        add = self.add_argument
        add("--target", metavar="COLUMN", help="what to predict: autism by default, or a number such as age")
        add("--groups", nargs=2, metavar=("CASE", "CONTROL"), help="the two groups of that column to compare")
        add(
            "--covariates",
            nargs="+",
            action="extend",
            metavar="COLUMN",
            help="adjust for these, and for motion where it is known unless one of them is none",
        )
        add("--exclude", type=Path, metavar="FILE", help="scans to leave out: a run's exclude.tsv, or ids")
        add("--max-fd", type=between(0.001), metavar="MM", help="leave out scans with a greater mean FD")

    def add_url(self) -> None:
        self.add_argument("--url", help="the service: CORTEXSERVE_URL, or else http://127.0.0.1:8000")


class _Paths(argparse.Action):
    """Expands `*.csv`, which the shells of Windows leave to the program."""

    def __call__(self, parser: Any, options: Any, words: Any, flag: str | None = None) -> None:
        matches = ([word] if Path(word).exists() else sorted(glob.glob(word)) or [word] for word in words)  # noqa: PTH207
        setattr(options, self.dest, [Path(name) for names in matches for name in names])


def between(low: Number, high: float = math.inf) -> Callable[[str], Number]:
    """An option's type: a number of the same type as `low`, from `low` to `high`."""

    def convert(text: str) -> Number:
        if not low <= (value := type(low)(text)) <= high:
            bounds = f"from {low:,} to {high:,}" if high < math.inf else f"at least {low}"
            raise argparse.ArgumentTypeError(f"it must be {bounds}")
        return value

    convert.__name__ = type(low).__name__
    return convert


def check_outputs(outputs: Sequence[Path], inputs: Sequence[Path], overwrite: bool) -> None:
    """Refuse to write these files of --out over an input, or unasked over anything."""
    if not next(path for path in outputs[0].absolute().parents if path.exists()).is_dir():
        raise InputError("--out must be a folder, but it is a file or lies under one.")
    existing = list(filter(Path.exists, outputs))
    for path in existing:
        if any(given.exists() and path.samefile(given) for given in inputs):
            raise InputError(f"{path}, one of the inputs, has the name of an output: choose another --out.")
    if existing and not overwrite:
        raise InputError(f"{existing[0]} exists already. Choose another --out, or pass --overwrite.")


def run(main: Callable[[], object]) -> None:
    """Run a command. What a user can mend takes one line, and exits with 1, or with 2 for a wrong option."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # On Windows, a pipe or a file gets a narrow code page.
    if logging.lastResort:
        logging.lastResort.setFormatter(logging.Formatter("warning: %(message)s"))
    try:
        main()
    except CortexServeError as error:
        _fail(error)
    except OSError as error:
        _fail(CortexServeError(str(error), "os_error"))
    except KeyboardInterrupt:
        sys.exit(130)


def _fail(error: CortexServeError) -> NoReturn:
    if "--json" in sys.argv:
        print(json.dumps(error.as_json(as_flag), default=str))
    print("error:", *error.worded(as_flag).split(), file=sys.stderr)
    for listing in getattr(error, "__notes__", ()):
        print(listing, file=sys.stderr)
    sys.exit(2 if error.code == USAGE else 1)


def progress_bar() -> "Progress":
    """Only a terminal shows it."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    return Progress(
        *columns, console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
    )


def track(items: Sequence[Item], description: str) -> Iterable[Item]:
    with progress_bar() as bar:
        yield from bar.track(items, description=description)


@contextmanager
def progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that moves a bar on by so many steps."""
    with progress_bar() as bar:
        task = bar.add_task(description, total=total)
        yield lambda steps: bar.advance(task, steps)
