"""The reader's options, as every command that reads connectome files takes them."""

from argparse import BooleanOptionalAction, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cortexserve.errors import as_flag

NAMES = ("select", "id_column", "site_column", "values", "order", "atlas_image", "tr", "confounds")


def add_reading_options(add: Callable[..., object]) -> None:
    """`add` is a parser's `add_argument`."""
    add("--select", action="append", metavar="KEY=VALUE", help="read only the files with this BIDS entity")
    add("--id-column", metavar="NAME", help="the table's column of ids, where its name does not show it")
    add("--site-column", metavar="NAME", help="the table's column of sites, likewise")
    add("--values", help="r or z, where the files do not show it")
    add("--order", default="auto", help="auto (default), upper, lower (nilearn's), upper-17 or lower-17")
    add("--atlas-image", type=Path, metavar="NIFTI", help="the atlas; by default Schaefer-100 is downloaded")
    add("--tr", type=float, metavar="SECONDS", help="for images: the time between volumes")
    add(
        "--confounds",
        action=BooleanOptionalAction,
        default=True,
        help="for images: regress those beside them",
    )


def reading_options(options: Namespace) -> dict[str, Any]:
    """The same as keywords of `read_files`."""
    return {name: getattr(options, name) for name in NAMES} | {"spell": as_flag}
