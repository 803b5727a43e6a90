"""Reading a phenotype table, and joining it to a cohort."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cortexserve.connectomes.cohort import Cohort, Files
from cortexserve.connectomes.formats.cells import SUMMARY_ROWS, read_rows
from cortexserve.connectomes.formats.columns import Facts, columns_for, interpret, plain, role_of
from cortexserve.errors import CortexServeError, InputError

MOST_BYTES = 256 * 2**20
SUBJECT_PREFIX = re.compile(r"^(?:subject|subj|sub|participant)[-_ ]?(?=.)")
NUMBERED_SUBJECT = re.compile(r"(?<![a-z0-9])(?:subject|subj|sub|participant)[-_ ]?(\d+)(?![a-z0-9])")


@dataclass
class Phenotype:
    """A table's rows: their ids (None without an id column), other names for them, and their facts."""

    ids: list[str] | None
    file_ids: list[str]
    sessions: list[str]
    facts: Facts


class Joined(NamedTuple):
    cohort: Cohort
    rows_without_subject: list[str]
    subjects_without_row: list[str]


def read_phenotype(path: Path | str, limit: int = MOST_BYTES) -> Phenotype:
    """A CSV, TSV or xlsx table with one row for each subject, or for each session."""
    path = Path(path)
    try:
        return phenotype_from(_read_columns(path, limit))
    except CortexServeError as error:
        raise error.within(path.name) from error


def phenotype_from(columns: Mapping[str, Sequence[str]]) -> Phenotype:
    """The same from columns of text."""
    names, count = list(columns), len(next(iter(columns.values())))
    id_columns, session_columns = columns_for("id", names), columns_for("session", names)[:1]
    file_columns = [name for name in id_columns if plain(name) == "fileid"]
    # pandas and R write row numbers under these names.
    unused = {*id_columns, *session_columns, *(n for n in names if re.fullmatch(r"X|i|Unnamed: \d+", n))}
    return Phenotype(
        list(columns[id_columns[0]]) if id_columns else None,
        list(columns[file_columns[0]]) if file_columns else [],
        list(columns[session_columns[0]]) if session_columns else [],
        interpret({name: cells for name, cells in columns.items() if name not in unused}, count),
    )


def _read_columns(path: Path, limit: int) -> dict[str, list[str]]:
    if path.suffix.lower() in (".xls", ".ods", ".numbers", ".sav"):
        raise InputError("This format is not read. Save the table as .xlsx or CSV.", "unreadable_file")
    rows = [(number, [cell.strip() for cell in cells]) for number, cells in read_rows(path, limit)]
    # A title may stand above the header, which is the row that names the most columns we know.
    known = [len({role_of(cell) for cell in cells} - {None}) for _, cells in rows[:30]]
    if not any(known) or known.index(max(known)) == len(rows) - 1:
        raise InputError(
            "The table needs a header with a column such as participant_id or SUB_ID, then its rows."
        )
    start = known.index(max(known))
    header = [name.lstrip("# ") for name in rows[start][1]]
    body = [(number, cells) for number, cells in rows[start + 1 :] if cells != rows[start][1]]
    body = [(number, cells) for number, cells in body if cells[0].lower() not in SUMMARY_ROWS]
    if not body:
        raise InputError("The table has a header but no rows.")
    if all(len(cells) == len(header) + 1 for _, cells in body) and any(cells[-1] for _, cells in body):
        header = ["", *header]  # R leaves out the name of the first column.
    for number, cells in body:
        if any(cells[len(header) :]):
            raise InputError(
                f"Line {number} has more cells than the header. Put quotes around text with a comma."
            )
    if len(header) * len(body) > limit // 8:
        raise InputError("The table has too many cells. Leave out the columns that you do not need.")
    columns: dict[str, list[str]] = {}
    for place, name in enumerate(header):
        cells = [row[place] if place < len(row) else "" for _, row in body]
        if name and columns.setdefault(name, cells) != cells:
            raise InputError(f"Two different columns are named {name[:40]}. Rename or remove one.")
    return columns


def subject_key(name: str) -> str:
    """What is left of an id without its letter case, `sub-` and leading zeros."""
    key = SUBJECT_PREFIX.sub("", name.strip().lower())
    number = re.fullmatch(r"0*(\d+)(?:[.,]0+)?", key)
    return number[1] if number else key


def _keys_within(name: str) -> set[str]:
    """The ids that a file name such as `Caltech_0051456_rois_cc200` may hold.

    A short number counts only after `sub`: elsewhere it is as likely a run, or the size of an atlas.
    """
    name = name.lower()
    words = [match.span() for match in re.finditer(r"[a-z0-9]+", name)][:16]
    parts = {name[start:end] for start, _ in words for _, end in words if end > start}
    keys = {subject_key(part) for part in parts if len(part) >= (4 if part.isdecimal() else 2)}
    return keys | {subject_key(number) for number in NUMBERED_SUBJECT.findall(name)}


def join_phenotype(cohort: Cohort, table: Phenotype) -> Joined:
    """A cohort with the table's facts, the ids of rows that match no subject, and the subjects with no row.

    What the table knows replaces what the cohort held, except a scan's own length and motion.
    Scans that match one row take that row's id, so that cross-validation keeps them together.
    """
    if table.ids is None:
        if len(table.facts.labels) != len(cohort) or not all(map(_is_numbered_row, cohort.ids)):
            raise InputError("The phenotype table has no id column. Name it participant_id or SUB_ID.")
        return Joined(with_facts(cohort, table.facts, np.arange(len(cohort))), [], [])
    index: dict[str, list[int]] = defaultdict(list)
    for names in (table.ids, table.file_ids):
        for row, name in enumerate(names):
            if name and name != "no_filename" and row not in index[subject_key(name)]:
                index[subject_key(name)].append(row)
    sessions = cohort.phenotype.get("session", np.full(len(cohort), ""))
    rows = np.array(
        [_row_of(name, str(ses), table, index) for name, ses in zip(cohort.ids, sessions, strict=True)]
    )
    if (rows < 0).all():
        raise InputError(
            "No row of the phenotype table matches a subject. Name the files and the rows alike.",
            "no_match",
            quote=f"Its ids are like {table.ids[0][:40]!r}, and the subjects' like {cohort.ids[0][:60]!r}.",
        )
    subjects = [subject_key(table.ids[row]) if row >= 0 else None for row in rows]
    spellings = defaultdict(set)
    for subject, name in zip(subjects, cohort.ids, strict=True):
        spellings[subject].add(name)
    joined = with_facts(cohort, table.facts, rows)
    joined.ids = [
        table.ids[row] if subject and len(spellings[subject]) > 1 else name
        for row, subject, name in zip(rows, subjects, cohort.ids, strict=True)
    ]
    return Joined(
        joined,
        list(dict.fromkeys(name for name in table.ids if name and subject_key(name) not in spellings)),
        list(dict.fromkeys(name for name, row in zip(cohort.ids, rows, strict=True) if row < 0)),
    )


def describe_mismatches(joined: Joined | Files, most: int = 20) -> list[str]:
    """A line for each kind of mismatch that there is, with up to `most` of its ids."""
    kinds = {
        "Phenotype rows that match no subject": joined.rows_without_subject,
        "Subjects with no phenotype row": joined.subjects_without_row,
    }
    return [
        f"{kind} ({len(ids):,}): {', '.join(ids[:most])}{', ...' * (len(ids) > most)}"
        for kind, ids in kinds.items()
        if ids
    ]


def _is_numbered_row(name: str) -> bool:
    """Whether the reader made this id up, for one of several subjects in a file."""
    return re.search(r"#\d+$", name) is not None


def _row_of(name: str, session: str, table: Phenotype, index: Mapping[str, list[int]]) -> int:
    assert table.ids is not None
    rows = index.get(subject_key(name), [])
    if not rows and not _is_numbered_row(name):
        keys = [key for key in _keys_within(name) if key in index]
        # `A_01` is a better match than the `A` inside it.
        keys = [key for key in keys if not any(key in other and key != other for other in keys)]
        rows = sorted({row for key in keys for row in index[key]})
    rows = [row for row in rows if table.ids[row] == name] or rows
    if table.sessions and session:
        wanted = subject_key(session.removeprefix("ses-"))
        rows = [
            row for row in rows if subject_key(table.sessions[row].removeprefix("ses-")) == wanted
        ] or rows
    if any(not _same(table.facts, rows[0], row) for row in rows[1:]):
        raise InputError(
            f"A subject matches {len(rows)} phenotype rows that differ. Keep one row "
            "for each subject, or tell them apart in a session column.",
            "ambiguous_phenotype",
            quote=f"The subject is {name[:60]}.",
        )
    return rows[0] if rows else -1


def _same(facts: Facts, first: int, second: int) -> bool:
    columns: list = [facts.labels, facts.sites, facts.n_timepoints, facts.mean_fd, *facts.phenotype.values()]
    return all(str(column[first]) == str(column[second]) for column in columns)  # As text, NaN equals NaN.


def with_facts(cohort: Cohort, facts: Facts, rows: np.ndarray) -> Cohort:
    """`cohort` with the facts of `rows`, in which -1 stands for no row."""

    def picked(column: np.ndarray) -> np.ndarray:
        return np.where(rows >= 0, column[rows], np.nan if column.dtype == float else "")

    def merged(first: np.ndarray, second: np.ndarray | None) -> np.ndarray:
        if second is None or first.dtype.kind != second.dtype.kind:
            return first
        return np.where(np.isnan(first) if first.dtype == float else first == "", second, first)

    added = {
        name: merged(picked(column), cohort.phenotype.get(name)) for name, column in facts.phenotype.items()
    }
    return dataclasses.replace(
        cohort,
        labels=merged(picked(facts.labels), cohort.labels),
        sites=[
            (facts.sites[row] if row >= 0 else None) or old
            for row, old in zip(rows, cohort.sites, strict=True)
        ],
        n_timepoints=merged(cohort.n_timepoints, picked(facts.n_timepoints)),
        mean_fd=merged(cohort.mean_fd, picked(facts.mean_fd)),
        phenotype=cohort.phenotype | added,
    )
