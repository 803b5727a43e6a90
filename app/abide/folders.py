"""Private folders for uploads. Each has a lock beside it, which shows whether its service still runs."""

import asyncio
import shutil
import tempfile
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from cortexserve.errors import UnavailableError

PREFIX = "cortexserve-upload-"


@asynccontextmanager
async def upload_folder() -> AsyncIterator[Path]:
    """The service owns it, and so removes it even if the worker that filled it was killed."""
    folder = Path(tempfile.gettempdir(), PREFIX + uuid.uuid4().hex)
    lock = _lock_of(folder)
    try:
        with needing_room():
            lock.acquire()
            folder.mkdir(0o700)
        yield folder
    finally:
        await asyncio.shield(asyncio.to_thread(_remove, folder, lock))


def remove_abandoned_uploads() -> None:
    """The system frees a killed service's locks. A running one's, and other users', cannot be taken."""
    for path in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        lock = _lock_of(path)
        with suppress(OSError):
            lock.acquire()
            _remove(path.with_suffix(""), lock)


@contextmanager
def needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(f"The temporary folder cannot be written: {error.strerror}.") from None


def _lock_of(folder: Path) -> BaseFileLock:
    return FileLock(folder.with_suffix(".lock"), blocking=False, mode=0o600, thread_local=False)


def _remove(folder: Path, lock: BaseFileLock) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    lock.release()
    with suppress(OSError):
        Path(lock.lock_file).unlink()
