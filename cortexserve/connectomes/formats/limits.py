"""Limits on what a file unpacks to, and plain errors for damaged files."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cortexserve.errors import CortexServeError, InputError, LimitError

MOST_BYTES = 8 * 2**30
MOST_PARCELS = 2000
MOST_SUBJECTS = 100_000


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise LimitError(f"The file unpacks to more than the limit of {limit / 2**20:,.4g} MiB. Split it up.")


def check_zip(path: Path, limit: int) -> None:
    """Check an `.npz` or `.xlsx` by its declared sizes, beyond which `zipfile` never reads."""
    with zipfile.ZipFile(path) as archive:
        check_size(sum(member.file_size for member in archive.infolist()), limit)


@contextmanager
def parsing(kind: str) -> Iterator[None]:
    """Turn whatever a library raises on a damaged file into an InputError. Their types are not documented."""
    try:
        yield
    except CortexServeError:
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"The file cannot be opened: {error.strerror}.", "unreadable_file") from error
    except Exception as error:
        raise InputError(
            f"The file is damaged, cut short or not {kind}. Copy or export it again.", "unreadable_file"
        ) from error
