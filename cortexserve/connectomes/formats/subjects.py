"""A phenotype table: one row of facts for each subject or session."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from cortexserve.connectomes.cohort import Cohort
from cortexserve.connectomes.formats.cells import SUMMARY_ROWS, Row, read_rows, to_number
from cortexserve.connectomes.formats.columns import ROLES, columns_for, examples, interpret, plain, role_of
from cortexserve.errors import CortexServeError, InputError

MOST_BYTES, MOST_BYTES_FOUND = 256 * 2**20, 32 * 2**20
HEADER_ROWS = 30


@dataclass
class Phenotype:
    """A table's rows as `facts`, a cohort without edges, and the `columns` that gave those, by role.

    `id_columns` holds what may be the rows' ids, the likeliest first.
    """

    id_columns: dict[str, list[str]]
    sessions: list[str]
    facts: Cohort
    columns: dict[str, str]
    path: Path | None

    @property
    def ids(self) -> list[str] | None:
        """Those of the likeliest column."""
        return next(iter(self.id_columns.values()), None)


def read_phenotype(
    path: Path | str, limit: int = MOST_BYTES, *, id_column: str | None = None, site_column: str | None = None
) -> Phenotype:
    """A CSV, TSV or xlsx table with one row for each subject, or for each session."""
    path = Path(path)
    named = {role: name for role, name in (("id", id_column), ("site", site_column)) if name}
    try:
        return phenotype_from(_read_columns(path, limit, named), named, path)
    except CortexServeError as error:
        raise error.within(path.name) from error


def table_among_scans(path: Path, named: Mapping[str, str], limit: int) -> Phenotype | None:
    """The table in a file that held no connectome, if its header names ids, and facts or few columns."""
    limit = min(limit, MOST_BYTES_FOUND)
    try:
        rows = list(islice(read_rows(path, limit), HEADER_ROWS))
    except CortexServeError:
        return None
    header = rows[_header_row(rows, named)][1] if rows else []
    if len(header) > 1000 or not columns_for("id", header, named):
        return None
    if len(header) < 2 or (len(header) > 30 and len(_roles(header, named)) < 2):
        return None
    return phenotype_from(_read_columns(path, limit, named), named, path)


def phenotype_from(
    columns: Mapping[str, Sequence[str]], named: Mapping[str, str] | None = None, path: Path | None = None
) -> Phenotype:
    """The same from columns of text. `named` has the columns that the user named, by role."""
    named = named or {}
    for role in named:
        if not columns_for(role, columns, named):
            raise InputError(
                f"The table lacks the {role} column that was named.",
                "no_column",
                quote=f"It has {examples([name[:40] for name in columns], 20)}.",
            )
    candidates = columns_for("id", columns, named)
    # Among names that only end like an id's, the column that tells the most rows apart is the likeliest.
    candidates.sort(key=lambda name: 0 if role_of(name) else 1 / len(set(columns[name])))
    ids = {name: list(columns[name]) for name in candidates}
    sessions = columns_for("session", columns, named)[:1]
    # pandas and R write row numbers under these names.
    unused = {
        *candidates[:1],
        *sessions,
        *(n for n in columns if role_of(n) == "id" or re.fullmatch(r"X|i|Unnamed: \d+", n)),
    }
    count = len(next(iter(columns.values())))
    rows = next(iter(ids.values()), [f"row {number}" for number in range(1, count + 1)])
    facts, used = interpret({name: columns[name] for name in columns if name not in unused}, rows, named)
    if sessions:
        used["session"] = sessions[0]
    # Where the ids are those of scans, another column may say whose they are.
    for name in columns_for("id", columns)[:1]:
        if name not in candidates[:1] and plain(name).startswith(("sub", "participant")):
            facts.phenotype["participant_id"], used["person"] = np.array(columns[name], str), name
    return Phenotype(ids, list(columns[sessions[0]]) if sessions else [], facts, used, path)


def _roles(header: Sequence[str], named: Mapping[str, str]) -> list[str]:
    return [role for role in ROLES if columns_for(role, header, named)]


def _header_row(rows: Sequence[Row], named: Mapping[str, str]) -> int:
    """A title may stand above the header, which is the row that names the most columns we know."""
    known = [
        (
            len(_roles([cell for cell in cells[:1000] if to_number(cell) is None], named)),
            sum(map(bool, cells)),
        )
        for _, cells in rows[:HEADER_ROWS]
    ]
    most = max(roles for roles, _ in known)
    widest = max(filled for roles, filled in known if roles == most)
    return next(row for row, (roles, filled) in enumerate(known) if roles == most and 2 * filled > widest)


def _is_subject(cells: list[str]) -> bool:
    """Not a total, nor a rule or a row of units, which has no number and no letter in its first cell."""
    has_facts = re.search(r"\w", cells[0]) or re.search(r"\d", "".join(cells)) or any(map(str.isalnum, cells))
    return bool(has_facts) and cells[0].lower() not in SUMMARY_ROWS


def _read_columns(path: Path, limit: int, named: Mapping[str, str]) -> dict[str, list[str]]:
    if path.suffix.lower() in (".xls", ".ods", ".numbers", ".sav"):
        raise InputError("This format is not read. Save the table as .xlsx or CSV.", "unreadable_file")
    rows = [(number, [cell.strip() for cell in cells]) for number, cells in read_rows(path, limit)]
    start = _header_row(rows, named) if rows else 0
    if start >= len(rows) - 1 or not (named or _roles(rows[start][1], named)):
        raise InputError(
            "The table needs a header, then its rows. Call its ids participant_id, or name their column with",
            option="id_column",
            value="NAME",
            quote=f"It starts with {examples([cell[:40] for cell in rows[start][1]])}." if rows else "",
        )
    header = [name.lstrip("# ") for name in rows[start][1]]
    body = [row for row in rows[start + 1 :] if row[1] != rows[start][1] and _is_subject(row[1])]
    if not body:
        raise InputError("The table has a header but no rows.")
    if all(len(cells) == len(header) + 1 for _, cells in body) and any(cells[-1] for _, cells in body):
        header = ["", *header]  # R leaves out the name of the first column.
    for number, cells in body:
        if any(cells[len(header) :]):
            raise InputError(
                f"Line {number} has more cells than the header. Put quotes around text with a comma.",
                quote=f"It starts with {examples([cell[:40] for cell in cells], 3)}.",
            )
    if len(header) * len(body) > limit // 8:
        raise InputError("The table has too many cells. Leave out the columns that you do not need.")
    columns: dict[str, list[str]] = {}
    for place, name in enumerate(header):
        cells = [row[place] if place < len(row) else "" for _, row in body]
        if name and columns.setdefault(name, cells) != cells:
            raise InputError(f"Two different columns are named {name[:40]}. Rename or remove one.")
    return columns
