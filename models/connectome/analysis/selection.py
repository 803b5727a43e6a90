"""Which scans are left out and why, and the lists that name them."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cortexserve.cohort import Cohort
from cortexserve.connectomes.formats.cells import MISSING, read_rows
from cortexserve.connectomes.formats.columns import plain, role_of
from cortexserve.connectomes.phenotype import subject_key
from cortexserve.errors import CortexServeError, InputError
from models.connectome.target import as_words

if TYPE_CHECKING:
    from pandas import DataFrame

MOST_BYTES = 16 * 2**20


class Listed(NamedTuple):
    """An id to leave out. A `session`, or a `scan` from `scan_key`, narrows it to some of its scans."""

    id: str
    session: str = ""
    scan: str = ""
    reason: str = ""


@dataclass
class Flow:
    """The scans that are still `kept`, step by step. `reasons` gives each other scan its cause."""

    people: np.ndarray
    kept: np.ndarray
    reasons: dict[int, str] = field(default_factory=dict)
    steps: list[dict[str, Any]] = field(default_factory=list)

    def count(self, step: str, left_out: int = 0) -> None:
        remaining = {"scans": int(self.kept.sum()), "people": len(set(self.people[self.kept]))}
        self.steps.append({"step": step, "left_out": left_out, **remaining})

    def leave_out(self, mask: np.ndarray, reason: str) -> None:
        if (mask := mask & self.kept).any():
            self.kept = self.kept & ~mask
            self.reasons |= dict.fromkeys(np.flatnonzero(mask).tolist(), reason)
            self.count(reason, int(mask.sum()))


def scan_key(vector: np.ndarray) -> str:
    """Tells apart the scans of one id and session. Its letter keeps a spreadsheet from seeing a number."""
    return "s" + hashlib.blake2b(np.nan_to_num(vector).astype("<f4").tobytes(), digest_size=4).hexdigest()


def sessions_of(cohort: Cohort) -> list[str]:
    return as_words(cohort.phenotype.get("session", np.full(len(cohort), "")))


def read_exclusions(source: "str | Path | DataFrame | Iterable[str | Listed]") -> list[Listed]:
    """From a file or a data frame like a run's `exclude` table, a file with an id on each line, or ids."""
    if isinstance(source, str | Path):
        try:
            rows = [cells for _, cells in read_rows(Path(source), MOST_BYTES)]
        except CortexServeError as error:
            raise error.within("The exclusion list") from error
    elif hasattr(source, "columns"):
        rows = [list(map(str, source.columns)), *(list(map(str, row)) for row in source.to_numpy())]  # type: ignore[union-attr]
    else:
        return [name if isinstance(name, Listed) else Listed(str(name)) for name in source]
    start = next((n for n, cells in enumerate(rows[:30]) if "id" in map(role_of, cells)), None)
    header = ["id"] if start is None else [role_of(name) or plain(name) for name in rows[start]]
    if start is not None and "prediction" in header:
        raise InputError("The exclusion list is a table of all subjects. Give exclude.tsv, or only ids.")
    if start is None and len(rows) == 1:
        rows = [[cell] for cell in rows[0]]
    listed = []
    for cells in rows[0 if start is None else start + 1 :]:
        # The tables put a ' before text that a spreadsheet would run.
        values = [cell.strip().removeprefix("'") for cell in cells]
        given = dict(reversed(list(zip(header, values, strict=False))))
        given = {name: cell for name, cell in given.items() if cell.lower() not in {*MISSING, "none"}}
        if "id" in given:
            listed.append(Listed(*(given.get(name, "") for name in Listed._fields)))
    return listed


def match_exclusions(cohort: Cohort, listed: list[Listed]) -> tuple[dict[int, str], list[str]]:
    """The reason for each listed row, and the ids that match no scan. A person means all their scans."""
    index, sessions = defaultdict(set), [_session_key(word) for word in sessions_of(cohort)]
    for row, names in enumerate(zip(cohort.ids, cohort.people, strict=True)):
        for name in names:
            index[subject_key(name)].add(row)
    reasons: dict[int, str] = {}
    unmatched = []
    for one in listed:
        rows = index[subject_key(one.id)]
        rows = {row for row in rows if cohort.ids[row] == one.id and one.scan} or rows
        rows = {row for row in rows if not one.session or sessions[row] in ("", _session_key(one.session))}
        # A scan that was processed again has another key.
        rows = {row for row in rows if one.scan and scan_key(cohort.vectors[row]) == one.scan} or rows
        reasons |= dict.fromkeys(rows, one.reason)
        unmatched += [one.id] * (not rows)
    if unmatched and not reasons:
        raise InputError(
            "Nothing in the exclusion list matches a scan. List the ids as subjects.tsv gives them.",
            "no_match",
            quote=f"Its ids are like {unmatched[0][:40]!r}, and the scans' like {cohort.ids[0][:60]!r}.",
        )
    return reasons, unmatched


def _session_key(name: str) -> str:
    return subject_key(name.removeprefix("ses-"))
