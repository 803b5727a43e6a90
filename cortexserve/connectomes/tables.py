"""A table of numbers, with or without a title, a header and columns of ids."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from cortexserve.atlas import Atlas
from cortexserve.connectomes.cells import Row, read_rows, to_number
from cortexserve.connectomes.columns import plain, role_of
from cortexserve.connectomes.content import Content
from cortexserve.errors import InputError

INDEX_NAMES = {
    "",
    "unnamed0",
    "index",
    "node",
    "time",
    "t",
    "tr",
    "volume",
    "frame",
    "timepoint",
    "roi",
    "parcel",
}
WIDE = 2000  # Wider rows are edges, for which float32 is enough; time series keep float64.


def read_table(path: Path, atlas: Atlas, limit: int) -> Content:
    """The table in a text file or workbook. `atlas` only helps to tell ids and padding from data."""
    header, rows = _split_header(read_rows(path, limit))
    first = next(rows)
    if header is not None and len(header) == len(first[1]) - 1 and first[1][-1].strip():
        header = ["", *header]  # R leaves out the name of the first column.
    width = max(len(first[1]), len(header or []))
    names = [*header, *[""] * (width - len(header))] if header else [""] * width
    widths = {atlas.n_parcels, atlas.n_edges, atlas.n_edges + atlas.n_parcels, atlas.n_parcels**2}
    aside = {column for column, name in enumerate(names) if name and role_of(name)}
    aside |= {column for column, cell in enumerate(first[1][:20]) if to_number(cell) is None}
    array, texts = _read_numbers(chain([first], rows), width, aside, pad=path.suffix.lower() == ".xlsx")

    kept = [column for column in range(width) if column not in aside]
    empty = np.isnan(array).all(axis=0)
    for end in (-1, 0):  # A trailing separator, or a margin in a spreadsheet.
        while len(kept) > 1 and len(kept) not in widths and empty[kept[end]] and not names[kept[end]]:
            kept.pop(end)
    if len(kept) > 1 and _is_index(array[:, kept[0]], names[kept[0]] if header else None, len(kept), widths):
        texts.setdefault(kept[0], [f"{value:.0f}" for value in array[:, kept[0]]])
        aside.add(kept.pop(0))
    if not kept:
        raise InputError("The file holds no connectome, only facts about subjects.", "wrong_shape")
    labelled = sorted(aside, key=lambda column: (role_of(names[column]) != "id", not names[column], column))
    content = Content(array[:, kept], [names[column] for column in kept] if header else None)
    if labelled and role_of(names[labelled[0]]) in ("id", None):
        content.rows = texts[labelled.pop(0)]
    content.facts = {names[column]: texts[column] for column in labelled if names[column]}
    return content


def _split_header(rows: Iterator[Row]) -> tuple[list[str] | None, Iterator[Row]]:
    """The header, if there is one, and the rows of numbers. Titles and comments above them are dropped."""
    above: list[list[str]] = []
    for number, cells in rows:
        numbers = [to_number(cell) for cell in cells[:200] if cell.strip()]
        is_comment = cells[0].lstrip().startswith("#") and cells[0].strip().lower() != "#n/a"
        if is_comment or 2 * numbers.count(None) >= len(numbers) > 0 or _is_numbered_header(cells):
            above.append([cell.strip() for cell in cells])
            continue
        for header in reversed(above):
            if header[0] == "#" and len(header) > len(cells):
                header = header[1:]
            if sum(map(bool, header)) >= max(2, 0.8 * sum(bool(cell.strip()) for cell in cells)):
                return [header[0].lstrip("# "), *header[1:]], chain([(number, cells)], rows)
        return None, chain([(number, cells)], rows)
    raise InputError("The file has no rows of numbers.", "wrong_shape")


def _is_numbered_header(cells: list[str]) -> bool:
    """Parcel numbers, as pandas, ABIDE and giga_connectome write them: small, whole and all different."""
    filled = [cell.strip().removesuffix(".0") for cell in cells if cell.strip()]
    numbers = [int(cell) for cell in filled if cell.isdecimal() and len(cell) < 8]
    if len(numbers) < max(4, 0.9 * len(filled) - 1) or len(set(numbers)) < len(numbers):
        return False
    return max(numbers) <= 2 * len(numbers) or numbers == sorted(numbers)


def _read_numbers(
    rows: Iterator[Row], width: int, aside: set[int], pad: bool
) -> tuple[np.ndarray, dict[int, list[str]]]:
    """All columns as numbers, and those in `aside` as text. A first column found to be text joins `aside`."""
    texts: dict[int, list[str]] = {column: [] for column in {0, *aside}}
    parsed = []
    footnote = None
    for number, cells in rows:
        if cells[0].lstrip().startswith("# "):
            continue
        if len(cells) < width and width > 2 and not pad and to_number(cells[0]) is None and len(cells) < 30:
            footnote = footnote or number  # Harmless unless more numbers follow.
            continue
        if footnote or (len(cells) < width - 1 and not pad) or any(cell.strip() for cell in cells[width:]):
            raise InputError(
                f"Line {footnote or number} does not have the {width:,} cells of the other rows. Give every row "
                "the same length, with n/a for a missing value.",
                "wrong_shape",
            )
        if len(cells) == width - 1 and not pad and parsed and not np.isnan(parsed[0][-1]):
            raise InputError(f"Line {number} lacks a cell. Write n/a for a missing value.", "wrong_shape")
        cells = [*cells[:width], *[""] * (width - len(cells))]
        for column, text in texts.items():
            text.append(cells[column].strip())
        if width > 1 and to_number(cells[0]) is None and float(parsed[0][0] if parsed else 0).is_integer():
            aside.add(0)
        for column in aside:
            cells[column] = "nan"
        with np.errstate(over="ignore"):  # What overflows is refused later, as infinite.
            parsed.append(_numbers(cells, number).astype(np.float32 if width > WIDE else float))
    if not parsed:
        raise InputError("The rows of numbers are shorter than the header.", "wrong_shape")
    return np.array(parsed), texts


def _numbers(cells: list[str], line: int) -> np.ndarray:
    try:
        return np.array(cells, float)
    except ValueError:
        numbers = [to_number(cell) for cell in cells]
    if None in numbers:
        raise InputError(
            f"Line {line}, column {numbers.index(None) + 1} is not a number. Write numbers like -0.25, with n/a "
            "for a missing value.",
            "bad_values",
        )
    return np.array(numbers)


def _is_index(column: np.ndarray, name: str | None, width: int, widths: set[int]) -> bool:
    """Whether a first column of numbers counts rows or names subjects."""
    if name is not None:
        return plain(name) in INDEX_NAMES
    if not np.isfinite(column).all() or (column % 1).any():
        return False
    return width - 1 in widths or (len(column) > 3 and bool((np.diff(column) == 1).all()))
