"""Real-time EMG decoding and fMRI connectome analysis. For research only, never diagnosis."""

import sys
from collections.abc import Sequence

from app.commands import brand, brand_node, cohort, replay, serve, simulate
from cortexserve import __version__
from cortexserve.commandline import Parser, run

COMMANDS = {
    "serve": serve,
    "simulate": simulate,
    "replay": replay,
    "cohort": cohort,
    "brand": brand,
    "brand-node": brand_node,
}


def dispatch(arguments: Sequence[str]) -> None:
    """Each command is a module, with `add_options(parser)`, `run(options)` and its help as the docstring."""
    parser = Parser("cortexserve", __doc__)
    parser.add_argument("--version", action="version", version=f"cortexserve {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        module.add_options(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    name, *rest = arguments or ["--help"]
    if name not in COMMANDS:
        parser.parse_args([name])  # Shows the help or the version, or refuses.
    # Only a command's own parser can take files on both sides of an option.
    COMMANDS[name].run(commands.choices[name].parse_intermixed_args(rest))


def main() -> None:
    run(lambda: dispatch(sys.argv[1:]))


if __name__ == "__main__":
    main()
