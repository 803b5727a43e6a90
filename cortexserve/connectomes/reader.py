"""The one reader of connectome files, for the service, the command line and the trainer."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cortexserve.atlas import Atlas, atlas_for
from cortexserve.connectomes.cohort import Cohort, Files, concatenate
from cortexserve.connectomes.conventions import check_options
from cortexserve.connectomes.discovery import Run, Scan, find_scans, holds_results
from cortexserve.connectomes.discovery.choices import Choices, Selection
from cortexserve.connectomes.discovery.filenames import READABLE, TABLES
from cortexserve.connectomes.formats.limits import MOST_BYTES
from cortexserve.connectomes.formats.subjects import Phenotype, read_phenotype, table_among_scans
from cortexserve.connectomes.parcellation import described, usual_atlas
from cortexserve.connectomes.phenotype import AS_TABLE, join_tables
from cortexserve.connectomes.runs import SPOILING, Reader, combined
from cortexserve.errors import CortexServeError, InputError, Spelling, as_keyword
from cortexserve.wire.connectomes import FileUse

Paths = Path | str | Sequence[Path | str]


class Unreadable(NamedTuple):
    path: Path
    reason: str


class Part(NamedTuple):
    scan: Scan
    run: Run
    cohort: Cohort


@dataclass
class LeftOut:
    """The files that gave no scan. `tables` are those that turned out to be about the subjects."""

    passed: dict[Path, str]
    named: dict[str, str]
    strict: bool
    limit: int
    errors: dict[Path, CortexServeError] = field(default_factory=dict)
    tables: list[Phenotype] = field(default_factory=list)

    def add(self, run: Run, error: CortexServeError) -> None:
        path = run.name.path
        try:
            if run.name.extension in TABLES and (table := table_among_scans(path, self.named, self.limit)):
                is_output = holds_results(path.parent) and run.name.stem != "participants"
                self.tables += [table] * (not is_output)
                error = InputError("It is a table about subjects, and no connectome.", "no_connectome")
        except InputError as fault:
            error = fault.at()
        if self.strict and error.code != "no_connectome":
            raise error.within(path.name) from error
        self.errors[path] = error.at(*error.places)  # A traceback would keep the file's arrays.


def read_connectomes(paths: Paths, **options: Any) -> tuple[Cohort, list[Unreadable]]:
    """The cohort that `read_files` gives, and the files that could not be read, each with its reason."""
    files = read_files(paths, **options)
    return files.cohort, [Unreadable(Path(path), reason) for path, reason in files.unreadable.items()]


def read_files(
    paths: Paths,
    table: Phenotype | Path | str | None = None,
    *,
    atlas: Atlas | None = None,
    values: str | None = None,
    order: str = "auto",
    select: Choices | None = None,
    id_column: str | None = None,
    site_column: str | None = None,
    atlas_image: Path | str | None = None,
    tr: float | None = None,
    confounds: bool = True,
    progress: Callable[[int, int], object] = lambda done, total: None,
    limit: int = MOST_BYTES,
    exclude: Collection[Path | str] = (),
    strict: bool = False,
    spell: Spelling = as_keyword,
) -> Files:
    """The connectomes in files and folders, joined to a phenotype `table`, and what became of every file.

    Without `table`, those that lie among the scans are used. Without `atlas`, it is the one that most scans
    have. `values` and `order` are as in `standardise`, and `select` picks files by the entities in their
    names, as in "desc=simple". `tr` and `confounds` apply to images. `progress(done, total)` is called after
    each scan. `limit` is the most bytes that one file may unpack to, and `exclude` names files to ignore. A
    file's error is raised if `strict` is set or no file could be read. `spell` words options in the reasons.
    """
    check_options(values, order, atlas)
    if tr is not None and not 0.05 <= tr <= 20:
        raise InputError("The TR must be from 0.05 to 20 seconds. Give it with", option="tr", value="SECONDS")
    named = {role: name for role, name in (("id", id_column), ("site", site_column)) if name}
    if isinstance(table, str | Path):
        table = read_phenotype(table, id_column=id_column, site_column=site_column)
    image = Path(atlas_image) if atlas_image else None
    given = [Path(paths)] if isinstance(paths, str | Path) else [Path(path) for path in paths]
    others = [Path(path) for path in (*exclude, image, table and table.path) if path]
    try:
        found = find_scans(given, others, Selection(select))
    except OSError as error:
        raise InputError(f"A folder cannot be listed: {error.strerror}.", "unreadable_file") from error
    reader = Reader(values, order, image, tr, confounds, limit, named)
    left = LeftOut(found.passed, named, strict, limit)

    parts = []
    for done, scan in enumerate(found.scans, 1):
        for run in scan.runs:
            try:
                parts.append(Part(scan, run, reader.read(run, scan, atlas)))
            except CortexServeError as error:
                left.add(run, error)
        progress(done, len(found.scans))
    if not parts:
        raise _nothing_read(left)
    usual = usual_atlas([part.cohort for part in parts])
    parts = _without_copies(_in_one_atlas(parts, usual, reader, left), left.passed)
    cohort = concatenate(_scans(parts, left.passed))
    usual, lookups = described(usual, parts[0].run.name.entities.get("atlas"), found.atlases, image)
    cohort.named_atlas = None if usual is atlas_for(usual.n_parcels) else usual

    files, tables = join_tables(cohort, [table] if table else left.tables, must_match=bool(table))
    for unused in (one.path for one in left.tables if one.path and one.path not in tables):
        why = "another was named" if table else "it matches no scan"
        left.errors[unused] = InputError(f"It is a table about subjects, but {why}.", "no_connectome")
    files.columns = reader.columns | files.columns
    if absent := named.keys() - files.columns.keys():
        raise InputError(
            f"No table has the {min(absent)} column that was named. Give the phenotype table too."
        )
    roles = dict.fromkeys([*lookups, *([image] if image else [])], "The atlas.")
    _account(files, roles | dict.fromkeys(tables, AS_TABLE), left, spell)
    return files


def _nothing_read(left: LeftOut) -> CortexServeError:
    if left.errors:
        path = min(left.errors, key=lambda path: left.errors[path].code == "no_connectome")
        return left.errors[path].within(path.name)
    example = next((f"{path.name} was passed over. {why}" for path, why in left.passed.items()), "")
    return InputError(f"No connectome files were found. They end in {', '.join(READABLE)}.", quote=example)


def _in_one_atlas(parts: list[Part], usual: Atlas, reader: Reader, left: LeftOut) -> list[Part]:
    """A file whose labels differ from the rest's is read again, and placed by them."""
    kept = []
    for scan, run, cohort in parts:
        own = cohort.atlas
        text = f"It has {own.n_parcels} parcels, and the others {usual.n_parcels}. Use one atlas."
        misfit = InputError(text, "wrong_atlas") if own.n_parcels != usual.n_parcels else None
        if own != usual and cohort.named_atlas:
            try:
                kept.append(Part(scan, run, reader.read(run, scan, usual)))
            except InputError as error:
                left.add(run, misfit or error)
        elif misfit:
            left.add(run, misfit)
        else:
            kept.append(Part(scan, run, cohort))
    return kept


def _scans(parts: list[Part], passed: dict[Path, str]) -> list[Cohort]:
    """A spoilt run is left out where its scan has a sound one, since the mean would hide the fault."""
    scans = []
    for _, group in groupby(parts, key=lambda part: id(part.scan)):
        runs = {part.run.name.path: part.cohort for part in group}
        spoilt = {path: flag for path, run in runs.items() for flag in run.flags[0] if flag in SPOILING}
        for path in spoilt if len(spoilt) < len(runs) else ():
            passed[path] = f"It is flagged {spoilt[path]}, so only the scan's other runs are read."
            del runs[path]
        scans += combined(list(runs.values()))
    return scans


def _without_copies(parts: list[Part], passed: dict[Path, str]) -> list[Part]:
    """Tools save a scan in two formats, or once alone and once in a stack of everyone, as CONN does.

    Equal scans under two names of their own stay, since that is a fault for QC to report.
    """
    stems = {part.run.name.stem for part in parts}
    if len(parts) == 1 or len(stems) == sum(len(part.cohort) for part in parts):
        return parts
    singles: dict[int, list[Part]] = defaultdict(list)
    kept = {}
    for place, part in sorted(enumerate(parts), key=lambda item: len(item[1].cohort) > 1):
        name, cohort = part.run.name, part.cohort
        keys = (np.nan_to_num(cohort.vectors[:, :64]).sum(axis=1) * 100).astype(int).tolist()
        originals = [_original(part, row, key, singles) for row, key in enumerate(keys)]
        if originals[0] and all(originals):
            passed[name.path] = f"It repeats what is read from other files, such as {originals[0].name}."
            continue
        if len(cohort) == 1:
            singles[keys[0]].append(part)
        if any(originals):
            part = part._replace(cohort=cohort.take([one is None for one in originals]))
        kept[place] = part
    return [kept[place] for place in sorted(kept)]


def _original(part: Part, row: int, key: int, singles: dict[int, list[Part]]) -> Path | None:
    """The file of one scan that `row` repeats. `singles` are such files, by their edges' `key`."""
    name, cohort = part.run.name, part.cohort
    for _, run, single in (other for near in (key - 1, key, key + 1) for other in singles.get(near, ())):
        if len(cohort) > 1:
            may_copy = cohort.ids[row] in (single.ids[0], f"{part.scan.name}#{row + 1}")
        else:
            may_copy = name.stem == run.name.stem and name.path.parent == run.name.path.parent
        if may_copy and np.allclose(cohort.vectors[row], single.vectors[0], 0, 1e-3, equal_nan=True):
            return run.name.path
    return None


def _account(files: Files, roles: dict[Path, str], left: LeftOut, spell: Spelling) -> None:
    cohort = files.cohort
    cohort.ids = [_valid(name) for name in cohort.ids]
    cohort.sites = [site and _valid(site) for site in cohort.sites]
    files.subjects_without_row = [_valid(name) for name in files.subjects_without_row]
    users = defaultdict(list)
    for name, own in zip(cohort.ids, cohort.files, strict=True):
        for file in own:
            users[file].append(name)
    account = {
        file: FileUse(file, "used", "", f"In {len(names):,} scans.")
        if len(names) > 1
        else FileUse(file, "used", names[0], "In this scan.")
        for file, names in users.items()
    }
    rest: list[tuple[Path, Any, str]] = [(path, "used", role) for path, role in roles.items()]
    for path, error in left.errors.items():
        rest.append(
            (path, "passed_over" if error.code == "no_connectome" else "unreadable", error.worded(spell))
        )
    rest += [(path, "passed_over", why) for path, why in left.passed.items()]
    for path, status, detail in rest:
        account.setdefault(str(path), FileUse(str(path), status, "", _valid(detail)))
    files.account = list(account.values())
    files.unreadable = {use.file: use.detail for use in files.account if use.status == "unreadable"}
    files.rename(_valid)


def _valid(name: str) -> str:
    """A file's name need not be valid Unicode, and then could be written nowhere."""
    return name.encode(errors="replace").decode()
