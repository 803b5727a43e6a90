"""The `cortexserve` command."""

import sys

import typer

from app.commands.serve import serve
from cortexserve.errors import CortexServeError

cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
cli.command()(serve)


@cli.callback()
def options() -> None:
    """Real-time EMG decoding and fMRI connectome analysis. For research only, never diagnosis."""


def main() -> None:
    try:
        cli()
    except (CortexServeError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
