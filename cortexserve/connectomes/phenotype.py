"""Joining phenotype tables to a cohort."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cortexserve.connectomes.cohort import Cohort, Files
from cortexserve.connectomes.formats.columns import examples
from cortexserve.connectomes.formats.subjects import Phenotype, read_phenotype
from cortexserve.errors import InputError

__all__ = ["Phenotype", "describe_mismatches", "join_phenotype", "read_phenotype"]

AS_TABLE = "The phenotype table."
SUBJECT_PREFIX = re.compile(r"^(?:subject|subj|sub|participant)[-_ ]?(?=.)")
NUMBERED_SUBJECT = re.compile(r"(?<![a-z0-9])(?:subject|subj|sub|participant)[-_ ]?(\d+)(?![a-z0-9])")


class Joined(NamedTuple):
    cohort: Cohort
    rows_without_subject: list[str]
    subjects_without_row: list[str]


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
    files = join_tables(cohort, [table], must_match=True)[0]
    return Joined(files.cohort, files.rows_without_subject, files.subjects_without_row)


def join_tables(cohort: Cohort, tables: Sequence[Phenotype], must_match: bool) -> tuple[Files, list[Path]]:
    """The same for any number of tables, and the paths of those that match a scan."""
    files, used, ids = Files(cohort), [], list(cohort.ids)
    stated = None
    matched = np.zeros(len(cohort), bool)
    for table in tables:
        column, rows = _match(cohort, table, _scope(cohort, table, tables), must_match)
        if (rows < 0).all():
            continue
        if len(tables) > 1:
            stated = _agreeing(stated or Cohort(cohort.ids, cohort.vectors), table, rows)
        files.cohort = with_facts(files.cohort, table.facts, rows)
        files.columns |= ({"id": column} if column else {}) | table.columns
        used += [table.path] if table.path else []
        matched |= rows >= 0
        if column:
            own = table.id_columns[column]
            spellings = defaultdict(set)
            for scan in np.flatnonzero(rows >= 0):
                spellings[subject_key(own[rows[scan]])].add(cohort.ids[scan])
            for scan in np.flatnonzero(rows >= 0):
                if len(spellings[subject_key(own[rows[scan]])]) > 1:
                    ids[scan] = own[rows[scan]]
            files.rows_without_subject += dict.fromkeys(
                n for n in own if n and subject_key(n) not in spellings
            )
    if matched.any():
        files.cohort.ids = ids
        files.subjects_without_row = list(dict.fromkeys(np.array(cohort.ids, object)[~matched]))
    return files, used


def _scope(cohort: Cohort, table: Phenotype, tables: Sequence[Phenotype]) -> list[bool]:
    """Among several tables, one with scans under its folder is about those: two studies may share ids."""
    if len(tables) > 1 and table.path:
        under = [Path(files[0]).is_relative_to(table.path.parent) for files in cohort.files]
        if any(under):
            return under
    return [True] * len(cohort)


def _agreeing(stated: Cohort, table: Phenotype, rows: np.ndarray) -> Cohort:
    """`stated` with one more table's facts, which must not change any."""
    joined = with_facts(stated, table.facts, rows)
    before, after = _known(stated), _known(joined)
    for name, column in before.items():
        for subject, old, new in zip(stated.ids, column, after[name], strict=True):
            if old != new and old == old and old not in (None, ""):
                raise InputError(
                    "The tables among the scans disagree. Name the one to use with",
                    "ambiguous_phenotype",
                    option="phenotype",
                    value="TABLE",
                    quote=f"For {subject[:60]}, {name[:40]} is {old} in one and {new} in {table.path}.",
                )
    return joined


def _known(cohort: Cohort) -> dict[str, Any]:
    return {"diagnosis": cohort.labels, "site": cohort.sites, **cohort.phenotype}


def _match(cohort: Cohort, table: Phenotype, scope: list[bool], must_match: bool) -> tuple[str, np.ndarray]:
    """The first id column that matches any scan, and each scan's row in it, or -1."""
    if table.ids is None:
        if len(table.facts) != len(cohort) or not all(map(_is_numbered_row, cohort.ids)):
            raise InputError(
                "The phenotype table has no id column. Name it with", option="id_column", value="NAME"
            )
        return "", np.arange(len(cohort))
    sessions = cohort.phenotype.get("session", np.full(len(cohort), ""))
    for column, ids in table.id_columns.items():
        index: dict[str, list[int]] = defaultdict(list)
        for row, name in enumerate(ids):
            if name:
                index[subject_key(name)].append(row)
        scans = zip(cohort.ids, sessions, scope, strict=True)
        rows = np.array(
            [_row_of(name, str(ses), table, ids, index) if is_in else -1 for name, ses, is_in in scans]
        )
        if (rows >= 0).any():
            return column, rows
    if must_match:
        raise InputError(
            "No row of the phenotype table matches a subject. Name them alike, or choose the ids with",
            "no_match",
            option="id_column",
            value="NAME",
            quote=f"Its ids are like {table.ids[0][:40]!r}, and the subjects' like {cohort.ids[0][:60]!r}.",
        )
    return "", rows


def describe_mismatches(files: Files, most: int = 20) -> list[str]:
    """Lines on the files, the columns used, and each kind of mismatch with `most` of its ids."""
    counts = Counter(use.status.replace("_", " ") for use in files.account)
    rows, subjects = files.rows_without_subject, files.subjects_without_row
    listed = {
        "Files": [f"{count:,} {status}" for status, count in counts.items()],
        "Phenotype table": [use.file for use in files.account if use.detail == AS_TABLE],
        "Columns used": [f"{name} as {role}" for role, name in files.columns.items()],
        f"Phenotype rows that match no subject ({len(rows):,})": rows,
        f"Subjects with no phenotype row ({len(subjects):,})": subjects,
    }
    return [f"{kind}: {examples(items, most)}" for kind, items in listed.items() if items]


def _is_numbered_row(name: str) -> bool:
    """Whether the reader made this id up, for one of several subjects in a file."""
    return re.search(r"#\d+$", name) is not None


def _row_of(name: str, session: str, table: Phenotype, ids: list[str], index: Mapping[str, list[int]]) -> int:
    rows = index.get(subject_key(name), [])
    if not rows and not _is_numbered_row(name):
        keys = [key for key in _keys_within(name) if key in index]
        # `A_01` is a better match than the `A` inside it.
        keys = [key for key in keys if not any(key in other and key != other for other in keys)]
        rows = sorted({row for key in keys for row in index[key]})
    rows = [row for row in rows if ids[row] == name] or rows
    if table.sessions and session:
        wanted = subject_key(session.removeprefix("ses-"))
        rows = [
            row for row in rows if subject_key(table.sessions[row].removeprefix("ses-")) == wanted
        ] or rows
    if any(not _same(table.facts, rows[0], row) for row in rows[1:]):
        raise InputError(
            f"A subject matches {len(rows)} phenotype rows that differ. Keep one row "
            "for each subject, tell them apart in a session column, or name the scans' own ids with",
            "ambiguous_phenotype",
            option="id_column",
            value="NAME",
            quote=f"The subject is {name[:60]}.",
        )
    return rows[0] if rows else -1


def _same(facts: Cohort, first: int, second: int) -> bool:
    columns: list = [facts.labels, facts.sites, facts.n_timepoints, facts.mean_fd, *facts.phenotype.values()]
    return all(str(column[first]) == str(column[second]) for column in columns)  # As text, NaN equals NaN.


def with_facts(cohort: Cohort, facts: Cohort, rows: np.ndarray) -> Cohort:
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
