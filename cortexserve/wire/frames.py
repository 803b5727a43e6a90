"""The binary formats that the service and its clients exchange: stream frames and .npy bodies."""

import io
import math
import struct

import numpy as np
from numpy.lib import format as npy

from cortexserve.errors import InputError

NPY_TYPE = "application/x-npy"
# An answer in .npy carries its other fields as JSON in this header.
FIELDS_HEADER = "cortexserve-fields"

_START = struct.Struct("<Q")
START_BYTES = _START.size
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


def pack_frame(start: int, rows: np.ndarray) -> bytes:
    """A little-endian uint64 `start`, then the rows: uint8 counts one way, float32 EMG the other."""
    return _START.pack(start) + rows.tobytes()


def unpack_frame(frame: bytes, dtype: str) -> tuple[int, np.ndarray]:
    """`start` and the values as one flat, read-only array of `dtype`, "u1" or "<f4"."""
    try:
        if len(frame) > START_BYTES:
            return _START.unpack_from(frame)[0], np.frombuffer(frame, dtype, -1, START_BYTES)
    except ValueError:
        pass
    raise InputError("A frame is a little-endian uint64 start, then one or more whole bins.", "bad_frame")


def is_npy(body: bytes) -> bool:
    return body.startswith(npy.MAGIC_PREFIX)


def pack_npy(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return file.getvalue()


def unpack_npy(body: bytes) -> np.ndarray:
    """A read-only view of the numbers in a .npy body. `numpy.load` would copy them, and trust the header."""
    file = io.BytesIO(body)
    try:
        shape, by_column, dtype = _HEADER_READERS[npy.read_magic(file)](file)
        if dtype.kind in "iuf" and math.prod(shape) * dtype.itemsize == len(body) - file.tell():
            return np.frombuffer(body, dtype, offset=file.tell()).reshape(
                shape, order="F" if by_column else "C"
            )
    except Exception:  # numpy's header parser raises whatever its input leads it to
        pass
    raise InputError("The body is not one whole .npy array of numbers, as numpy.save writes it.", "bad_npy")
