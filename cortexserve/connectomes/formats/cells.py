"""The rows of a delimited text file or a workbook, as text."""

import csv
import io
import math
import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path

from cortexserve.connectomes.formats.limits import check_size, check_zip, parsing
from cortexserve.errors import InputError

MISSING = frozenset({"", "n/a", "na", "nan", "-nan", "null", "none", "#n/a", "<na>", ".", "-", "?"})
MISSING |= {"#div/0!", "#value!", "#num!", "#ref!", "#null!"}
SUMMARY_ROWS = {"total", "sum", "mean", "average"}
SAMPLE_LINES = 12
ENCODINGS = ["utf_8", "utf_16", "cp1252"]

Row = tuple[int, list[str]]


def read_rows(path: Path, limit: int) -> Iterator[Row]:
    """Each row that is not empty, with its line number."""
    is_workbook = path.suffix.lower() == ".xlsx"
    with parsing("an .xlsx workbook" if is_workbook else "a table of text"):
        for number, cells in _workbook_rows(path, limit) if is_workbook else _text_rows(path, limit):
            if any(map(str.strip, cells)):
                yield number, cells


def to_number(cell: str) -> float | None:
    """The number in a cell, which may have a decimal comma; NaN if it is missing; None if it is text."""
    try:
        # Python alone reads 1_2 as twelve.
        return None if "_" in cell else float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        return math.nan if cell.strip().lower() in MISSING else None


def _text_rows(path: Path, limit: int) -> Iterator[Row]:
    from charset_normalizer import from_bytes

    check_size(path.stat().st_size, limit)
    text = from_bytes(path.read_bytes(), cp_isolation=ENCODINGS, steps=1, chunk_size=64, threshold=1).best()
    if text is None:
        raise InputError("The file is not text. Save it as CSV UTF-8.", "unreadable_file")
    lines = str(text).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    del text
    sample = islice((line for line in lines if line.strip() and line[0] != "#"), SAMPLE_LINES)
    separator = _separator(list(sample))
    for number, line in enumerate(rest := iter(lines), 1):
        if '"' in line:  # Only then can a cell hold a separator, or go on in the next line.
            whole = (f"{part}\n" for part in chain([line], rest))
            spaced = (part.replace("\t", " ").strip() + "\n" for part in whole)
            reader = csv.reader(
                spaced if separator == " " else whole, delimiter=separator, skipinitialspace=True
            )
            yield from ((number - 1 + reader.line_num, cells) for cells in reader)
        else:
            yield number, line.split(None if separator == " " else separator)


def _separator(lines: list[str]) -> str:
    """The first separator that the last line shares with most others. A comma may also be a decimal mark."""
    sample = "".join(line[:4000] + "\n" for line in lines)
    for separator in filter(sample.__contains__, "\t;|,"):
        widths = [len(cells) for cells in csv.reader(io.StringIO(sample), delimiter=separator)]
        if widths and sum(width > 1 for width in widths) >= min(len(widths), max(2, len(widths) / 3)):
            return separator
    return next((separator for separator in "\t;," if separator in "".join(lines[-1:])), " ")


def _workbook_rows(path: Path, limit: int) -> Iterator[Row]:
    import openpyxl

    check_zip(path, limit)
    with warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles that it leaves out.
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
    with closing(workbook):
        cells = 0
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # The declared size may be far beyond the cells in use.
            rows = 0
            for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
                # An empty cell takes no room in the file, but does here.
                cells += len(row) + 1
                check_size(8 * cells, limit)
                rows += len(row) > 1
                yield number, ["" if value is None else str(value) for value in row]
            if rows:
                return
