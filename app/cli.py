"""The `cortexserve` command."""

import json
import logging
import sys
from typing import Annotated, NoReturn

import typer

from app.commands.brand import brand
from app.commands.cohort import cohort
from app.commands.replay import replay
from app.commands.serve import serve
from app.commands.simulate import simulate
from cortexserve import __version__
from cortexserve.errors import CortexServeError, InputError

cli = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for command in (serve, simulate, replay, cohort, brand):
    cli.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"cortexserve {__version__}")
        raise typer.Exit


@cli.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Real-time EMG decoding and fMRI connectome analysis. For research only, never diagnosis."""


def main() -> None:
    if logging.lastResort:
        logging.lastResort.setFormatter(logging.Formatter("warning: %(message)s"))
    try:
        sys.exit(cli(sys.argv[1:] or ["--help"], "cortexserve", standalone_mode=False))
    except typer.TyperException as error:
        _fail(InputError(f"{error.format_message()} (see --help)", "usage"), error.exit_code)
    except CortexServeError as error:
        _fail(error)
    except OSError as error:
        _fail(CortexServeError(str(error), "os_error"))


def _fail(error: CortexServeError, status: int = 1) -> NoReturn:
    if "--json" in sys.argv:
        print(json.dumps(error.as_json(), default=str))
    print("error:", *error.detail.split(), file=sys.stderr)
    sys.exit(status)


if __name__ == "__main__":
    main()
