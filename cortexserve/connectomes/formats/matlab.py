"""The arrays and lists of names in a `.mat` file.

scipy trusts the sizes and type codes in a file: a wrong one exhausts memory or ends the process. So the
file's structure is checked first, and scipy is given only the variables that passed.
"""

import io
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cortexserve.connectomes.formats.limits import check_size, parsing
from cortexserve.errors import InputError

HEADER = 128
MATRIX, COMPRESSED = 14, 15
DATA_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
CELL, CHAR, NUMERIC = 1, 4, range(6, 16)
COMPLEX = 0x800
DEEPEST = 3


def read_mat(path: Path, limit: int) -> dict[str, np.ndarray]:
    """Numeric variables, and text ones as flat arrays of strings. Structs and objects are left out."""
    from scipy.io import loadmat

    with parsing("a MATLAB file"):
        check_size(path.stat().st_size, limit)
        content = memoryview(path.read_bytes())
        if bytes(content[124:HEADER]) != b"\x00\x01IM":
            raise InputError(
                "The file is not in MATLAB's formats 5 to 7. Save it with save(name, '-v7').",
                "unreadable_file",
            )
        safe, unpacked = [content[:HEADER]], 0
        for kind, body in _elements(content[HEADER:], padded=False):
            if kind == COMPRESSED:
                inflated = zlib.decompressobj().decompress(body, limit - unpacked + 1)
                check_size(unpacked + len(inflated), limit)
                kind, body = next(_elements(memoryview(inflated), padded=False))
            unpacked += len(body)
            if kind == MATRIX and _is_plain(body, 0):
                safe += [memoryview(struct.pack("<II", MATRIX, len(body))), body]
        variables = loadmat(io.BytesIO(b"".join(safe)))
        return {name: _flat_text(value) for name, value in variables.items() if not name.startswith("__")}


def _elements(content: memoryview, padded: bool = True) -> Iterator[tuple[int, memoryview]]:
    position = 0
    while position < len(content):
        kind, size = struct.unpack_from("<II", content, position)
        if kind >> 16:  # Up to four bytes share their tag's eight.
            yield kind & 0xFFFF, content[position + 4 : position + 4 + min(kind >> 16, 4)]
            position += 8
            continue
        if position + 8 + size > len(content):
            raise ValueError("an element runs past its end")
        yield kind, content[position + 8 : position + 8 + size]
        position += 8 + size + (-size % 8 if padded else 0)


def _is_plain(body: memoryview, depth: int) -> bool:
    """Whether a variable is real numbers, text or cells of those, with as much data as its shape says."""
    if not len(body):
        return depth > 0
    (_, flags), (_, shape), _, *parts = _elements(body)
    if bytes(body[:8]) != struct.pack("<II", 6, 8):
        raise ValueError("a variable lacks its flags")
    word = struct.unpack_from("<I", flags)[0]
    count = math.prod(struct.unpack(f"<{len(shape) // 4}I", shape))
    if word & 0xFF == CELL:
        whole = len(parts) == count and depth < DEEPEST
        return whole and all(kind == MATRIX and _is_plain(part, depth + 1) for kind, part in parts)
    if word & COMPLEX or word & 0xFF not in (CHAR, *NUMERIC):
        return False
    return len(shape) >= 8 and len(parts) == 1 and parts[0][0] in DATA_TYPES and count <= len(parts[0][1])


def _flat_text(value: np.ndarray) -> np.ndarray:
    """A cell array as the strings, or the stack of equal arrays, that it holds."""
    if value.dtype != object:
        return np.char.strip(value) if value.dtype.kind == "U" else value
    cells = [np.asarray(cell) for cell in value.ravel()]
    if all(cell.dtype.kind == "U" for cell in cells):
        return np.array(["".join(cell.ravel())[:200].strip() for cell in cells], str)
    if len({cell.shape for cell in cells}) == 1 and all(cell.dtype.kind in "fiu" for cell in cells):
        return np.array(cells)
    return np.empty(0)
