"""The `cortexserve` command."""

import sys
from typing import Annotated

import typer

from app.commands.serve import serve
from app.commands.simulate import simulate
from cortexserve import __version__
from cortexserve.errors import CortexServeError

cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (serve, simulate):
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
    try:
        cli()
    except (CortexServeError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
