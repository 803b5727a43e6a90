"""A table of numbers, with or without a title, a header and columns of ids."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path

import numpy as np

from cortexserve.atlas import Atlas
from cortexserve.connectomes.formats.cells import SUMMARY_ROWS, Row, read_rows, to_number
from cortexserve.connectomes.formats.columns import plain, role_of
from cortexserve.connectomes.formats.content import Content
from cortexserve.connectomes.formats.names import schaefer_names
from cortexserve.errors import InputError

INDEX_NAMES = {"", "unnamed0", "index", "node", "roi", "parcel", "time", "t", "tr", "volume", "frame"}
OF_MOTION = ("framewise_displacement", "trans_x", "mean_fd_post", "meanFD")
WIDE = 2000  # Wider rows are edges, for which float32 is enough; time series keep float64.


def read_table(path: Path, atlas: Atlas, limit: int, facts: Collection[str] = ()) -> Content:
    """The table in a text file or workbook. `atlas` only helps to tell ids and padding from data.

    `facts` names columns that are known to be about the subjects.
    """
    header, rows = _split_header(read_rows(path, limit))
    if any(name.startswith(OF_MOTION) for name in header):
        raise InputError(
            "It is no connectome, but a table of motion or confounds. Give it with its scan.", "no_connectome"
        )
    first = next(rows)
    if header and len(header) == len(first[1]) - 1 and first[1][-1].strip():
        header = ["", *header]  # R leaves out the name of the first column.
    width = max(len(first[1]), len(header))
    names = [*header, *[""] * (width - len(header))]
    widths = {atlas.n_parcels, atlas.n_edges, atlas.n_edges + atlas.n_parcels, atlas.n_parcels**2}
    named_apart = _named_apart(tuple(names), frozenset(map(plain, facts)))
    # Ids may start as numbers and go on as text, so an extra first column is not parsed either.
    if (not names[0] and header) or (not header and width - 1 in widths and first[1][-1].strip()):
        named_apart |= {0}
    textual = {column for column, cell in enumerate(first[1]) if to_number(cell) is None} - named_apart
    aside = textual | named_apart
    array, texts = _read_numbers(chain([first], rows), width, aside, ragged=path.suffix.lower() == ".xlsx")
    for column in textual:
        if 2 * sum(bool(cell) and to_number(cell) is not None for cell in texts[column]) >= len(array):
            raise _not_a_number(first[0], column, first[1][column])
    if not header and 0 in named_apart and (signal := _as_signal(texts[0])) is not None:
        array[:, 0], aside = signal, aside - {0}
        del texts[0]

    kept = [column for column in range(width) if column not in aside]
    empty = np.isnan(array).all(axis=0)
    for end in (-1, 0):  # A trailing separator, or a margin in a spreadsheet.
        while len(kept) > 1 and len(kept) not in widths and empty[kept[end]] and not names[kept[end]]:
            kept.pop(end)
    if len(kept) > 1 and not names[kept[0]] and _is_index(array[:, kept[0]], len(kept), widths):
        texts[kept[0]] = [f"{value:.0f}" for value in array[:, kept[0]]]
        kept.pop(0)
    if not kept:
        raise InputError("The file holds no connectome, only facts about subjects.", "wrong_shape")

    content = Content(array[:, kept], [names[column] for column in kept] if header else None)
    filled = [column for column in sorted(texts) if any(texts[column])]
    labels = [column for column in filled if role_of(names[column]) == "id"]
    labels += [column for column in filled if plain(names[column]) in INDEX_NAMES]
    labels += [n for n in filled if not role_of(names[n]) and _may_be_ids(texts[n], is_first=n == 0)]
    content.rows = texts[labels[0]] if labels else None
    if labels and role_of(names[labels[0]]) == "id" and len(set(texts[labels[0]])) > 1:
        content.lists_subjects = plain(names[labels[0]]) != "id" or len(filled) > 1
    beside = [
        n
        for n in filled
        if n not in labels[:1] or content.lists_subjects or plain(names[n]) in map(plain, facts)
    ]
    content.facts = {names[n]: texts[n] for n in beside if plain(names[n]) not in INDEX_NAMES}
    return content


def _as_signal(cells: list[str]) -> np.ndarray | None:
    """An unnamed first column's numbers, unless they are ids or evenly spaced times."""
    numbers = [to_number(cell) for cell in cells]
    signal = np.array(numbers, float)
    if None in numbers or not np.isfinite(signal).any():
        return None
    known = signal[np.isfinite(signal)]
    steps = np.diff(known)
    is_time = len(steps) > 1 and steps.min() > 0.9 * steps.max() > 0
    return None if is_time or not (known % 1).any() else signal


def _may_be_ids(cells: list[str], is_first: bool) -> bool:
    """Whether a column of unknown name tells the rows apart. The first may repeat a subject."""
    are_text = any(to_number(cell) is None for cell in cells)
    if is_first:
        return (are_text or all(cell.isdecimal() for cell in cells)) and 2 * len(set(cells)) >= len(cells)
    return are_text and len(set(cells)) == len(cells)


def _split_header(rows: Iterator[Row]) -> tuple[list[str], Iterator[Row]]:
    """The header, which may be empty, and the rows of numbers. Titles and comments above them are dropped."""
    above: list[Row] = []
    for number, cells in rows:
        numbers = [to_number(cell) for cell in cells[:200] if cell.strip()]
        is_comment = cells[0].lstrip().startswith("#") and to_number(cells[0]) is None
        if is_comment or 2 * numbers.count(None) >= len(numbers) > 0 or _is_numbered_header(cells):
            above = [*above[-100:], (number, [cell.strip() for cell in cells])]
            continue
        body = [(number, cells)]
        for place, (_, header) in reversed(list(enumerate(above))):
            if header[0] == "#" and len(header) > len(cells):
                header = header[1:]
            if sum(map(bool, header)) >= max(2, 0.8 * sum(bool(cell.strip()) for cell in cells)):
                # Below the header, a name with nothing beside it is a missing parcel or subject.
                blank = [
                    row for row in above[place + 1 :] if len(row[1]) > 1 and row[1][0] and not any(row[1][1:])
                ]
                return [header[0].lstrip("# "), *header[1:]], chain(blank, body, rows)
        return [], chain(body, rows)
    raise InputError("The file has no rows of numbers.", "wrong_shape")


def _is_numbered_header(cells: list[str]) -> bool:
    """Parcel numbers, as pandas, ABIDE and giga_connectome write them: small, whole and all different."""
    if not cells[0] and all(cell == str(number) for number, cell in enumerate(cells[1:])):
        return True
    filled = [cell.strip().removesuffix(".0") for cell in cells if cell.strip()]
    numbers = [int(cell) for cell in filled if cell.isdecimal() and len(cell) < 8]
    if len(numbers) < max(4, 0.9 * len(filled) - 1) or len(set(numbers)) < len(numbers):
        return False
    return max(numbers) <= 2 * len(numbers) or numbers == sorted(numbers)


@lru_cache(maxsize=16)
def _named_apart(names: tuple[str, ...], facts: frozenset[str]) -> frozenset[int]:
    """The columns whose names show that they are no parcels or edges."""
    apart = {
        n for n, name in enumerate(names) if name and (role_of(name) or plain(name) in INDEX_NAMES | facts)
    }
    if len(names) > WIDE:  # Thousands of edges are named by one pattern, which a column such as FIQ breaks.
        patterns = ["edge" if len(schaefer_names(name)) == 2 else re.sub(r"\d+", "0", name) for name in names]
        usual, count = Counter(patterns).most_common(1)[0]
        if count > 0.9 * len(names):
            apart |= {column for column, pattern in enumerate(patterns) if pattern not in (usual, "")}
    return frozenset(apart)


@np.errstate(over="ignore")  # What overflows is refused later, as infinite.
def _read_numbers(
    rows: Iterator[Row], width: int, aside: set[int], ragged: bool
) -> tuple[np.ndarray, dict[int, list[str]]]:
    """The columns in `aside` as text, and the rest as numbers. A workbook's rows end at their last value."""
    texts: dict[int, list[str]] = {column: [] for column in aside}
    parsed: list[np.ndarray] = []
    footnote = None
    for number, cells in rows:
        if parsed and (cells[0].lstrip().startswith("# ") or cells[0].strip().lower() in SUMMARY_ROWS):
            continue
        is_prose = all(to_number(cell) is None for cell in cells if cell.strip())
        if parsed and is_prose and (0 not in aside or (len(cells) < width and not ragged)):
            footnote = footnote or number  # Harmless unless more numbers follow.
            continue
        # A header may end in a separator that the rows lack.
        shortest = width - (not parsed or bool(np.isnan(parsed[0][-1])))
        if footnote or (len(cells) < shortest and not ragged) or any(cell.strip() for cell in cells[width:]):
            raise InputError(
                f"Line {footnote or number} does not have {width:,} cells of numbers like the rest. Give "
                "every row the same length, with n/a for a missing value.",
                "wrong_shape",
            )
        cells = cells[:width] + [""] * (width - len(cells))
        for column, text in texts.items():
            text.append(cells[column].strip())
            cells[column] = "nan"
        parsed.append(_numbers(cells, number, np.float32 if width > WIDE else float))
    return np.array(parsed), texts


def _numbers(cells: list[str], line: int, kind: type) -> np.ndarray:
    try:
        return np.array(cells, kind)
    except ValueError:
        numbers = [to_number(cell) for cell in cells]
    if None in numbers:
        raise _not_a_number(line, numbers.index(None), cells[numbers.index(None)])
    return np.array(numbers, kind)


def _not_a_number(line: int, column: int, cell: str) -> InputError:
    return InputError(
        f"Line {line}, column {column + 1} is not a number. Write numbers like -0.25, with n/a for a missing "
        "value.",
        "bad_values",
        quote=f"It is {cell[:30]!r}.",
    )


def _is_index(column: np.ndarray, width: int, widths: set[int]) -> bool:
    """Whether an unnamed first column of numbers counts rows or names subjects."""
    if not np.isfinite(column).all() or (column % 1).any():
        return False
    return width - 1 in widths or (
        len(column) > 3 and bool((column[1:] == column[0] + np.arange(1, len(column))).all())
    )
