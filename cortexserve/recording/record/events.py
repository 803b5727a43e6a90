"""What a record holds, and how that lies in its file.

The file is `MAGIC` and then frames. A frame is its length (uint64) and CRC-32 (uint32), little-endian, and a
MessagePack list of events. Frames are only ever appended, so whatever ends a process costs the last at most.
"""

import logging
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from cortexserve.errors import InputError

MAGIC = b"cortexserve record 1\n"
FRAME = struct.Struct("<QI")

logger = logging.getLogger(__name__)


class _Event(msgspec.Struct, array_like=True, gc=False):
    pass


class Began(_Event, tag="began"):
    """The first event. `units` is the number of counts in a bin, and `unit_ids` name them if they can."""

    session: str
    decoder: str
    fingerprint: str
    bin_size_s: float
    units: int
    unit_ids: tuple[str, ...] | None
    muscles: tuple[str, ...]


class Calibrated(_Event, tag="calibrated"):
    """What the next bins are decoded under: an exported calibration, or None for the checkpoint's own.

    It begins from a fresh state, unless it `fades` in. After bins that the record lost, `hidden` holds the
    decoder's state as float32.
    """

    time: float
    calibration: bytes | None
    fades: bool = False
    hidden: bytes | None = None


class Bins(_Event, tag="bins"):
    """Rows of uint8 counts from bin number `start`, and of the float32 output that they were given.

    `time` is when that was, in seconds since the epoch. A calibration's bins have no output.
    """

    start: int
    time: float
    spikes: bytes
    decoded: bytes


class Truth(_Event, tag="truth"):
    """Rows of the true EMG as float32, NaN where it is missing."""

    start: int
    time: float
    emg: bytes


class Mask(_Event, tag="mask"):
    """One byte a bin, zero for a bin that is not to be fitted on."""

    start: int
    marks: bytes


Event = Began | Calibrated | Bins | Truth | Mask
_DECODER = msgspec.msgpack.Decoder(list[Event])


def frame(events: Sequence[Event]) -> bytes:
    content = msgspec.msgpack.encode(events)
    return FRAME.pack(len(content), zlib.crc32(content)) + content


def read_events(path: Path) -> Iterator[Event]:
    """Up to the last whole frame, so a record can be read while it is being written, or after a kill."""
    content, position = memoryview(path.read_bytes()), len(MAGIC)
    if not MAGIC.startswith(bytes(content[:position])):
        raise InputError("It is not a session's record, or it comes from a later release.")
    while position + FRAME.size <= len(content):
        length, checksum = FRAME.unpack_from(content, position)
        body = content[position + FRAME.size : position + FRAME.size + length]
        if len(body) < length:
            logger.warning("%s ends in the middle of a write, and is read up to there.", path)
            return
        if not length or zlib.crc32(body) != checksum:
            message = "%s is damaged %.0f%% of the way in, and is read only up to there."
            logger.warning(message, path, 100 * position / len(content))
            return
        yield from _DECODER.decode(body)
        position += FRAME.size + length
