"""Finding the scans among files and folders, and saying why each other file is passed over."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, zip_longest
from pathlib import Path

from cortexserve.connectomes.discovery.choices import Selection, choose, is_same_run, problem_of
from cortexserve.connectomes.discovery.filenames import READABLE, Name, parse
from cortexserve.errors import InputError

# BIDS's folders for what is no functional scan.
SKIPPED_FOLDERS = {
    "anat",
    "atlases",
    "code",
    "dwi",
    "figures",
    "fmap",
    "log",
    "logs",
    "sourcedata",
    "__MACOSX",
}
ABOUT_THE_STUDY = ("atlas", "desc", "group", "space", "task", "tpl")


@dataclass
class Run:
    """A file to read, its companions by kind, and any reason to refuse it."""

    name: Name
    companions: dict[str, Path] = field(default_factory=dict)
    problem: InputError | None = None


@dataclass
class Scan:
    """The runs that make one row of a cohort, or one file with any number of subjects."""

    name: str
    runs: list[Run]
    session: str = ""


@dataclass
class Found:
    """`passed` says why each file is in no run. `atlases` are the `dseg` tables and images among those."""

    scans: list[Scan] = field(default_factory=list)
    passed: dict[Path, str] = field(default_factory=dict)
    atlases: list[Name] = field(default_factory=list)


def find_scans(
    paths: Sequence[Path], exclude: Collection[Path] = (), selection: Selection | None = None
) -> Found:
    """The scans in `paths`, in the order given, and by name within a folder."""
    found, selection = Found(), selection or Selection()
    named = {path for path in paths if not path.is_dir()}
    names = _listing(paths, named, exclude, found)
    beside = _companions(names, named)
    candidates = _without_other_tasks(
        selection.apply(_candidates(names, named, found), found.passed), named, selection, found
    )
    groups: dict[tuple, list[Name]] = defaultdict(list)
    for name in candidates:
        apart = [name.entities.get(key) for key in ("ses", "task", *selection.apart)]
        below = list(dropwhile(name.subject.__ne__, name.path.parts[:-1]))
        key = (name.person, *below, name.words, name.form is None and name.suffix, *apart)
        groups[key if name.subject else (name.path,)].append(name)

    telling = _telling_folders(candidates)
    studies = Counter(
        subject for _, subject, is_in_folder in {name.person for name in candidates} if is_in_folder
    )
    conflicts = []
    for members in groups.values():
        chosen, conflict = choose(members, selection, found.passed) if len(members) > 1 else (members, None)
        conflicts += [conflict] * bool(conflict)
        first = chosen[0]
        runs = [Run(one, _beside(one, beside), conflict or problem_of(one)) for one in chosen]
        found.scans.append(Scan(_id(first, telling, studies), runs, first.entities.get("ses", "")))
    if conflicts and conflicts[0] and 2 * len(conflicts) >= len(groups):
        raise conflicts[0]  # The few scans that happen to have one file are no cohort.
    return found


def _listing(paths: Sequence[Path], named: set[Path], exclude: Collection[Path], found: Found) -> list[Name]:
    unwanted = {path.resolve() for path in exclude}
    unwanted_names = {path.name for path in (*exclude, *unwanted)}
    seen: set[Path] = set()
    listed = dict(entry for path in paths for entry in ([(path, "")] if path in named else _walk(path, seen)))
    names = []
    for path, reason in listed.items():
        if path.name in unwanted_names and path.resolve() in unwanted:
            continue
        if reason and path not in named:
            found.passed[path] = reason
        else:
            names.append(parse(path))
        if "_dseg." in f"_{path.name}" and not path.name.startswith(("sub-", ".")):
            found.atlases.append(parse(path))
    return names


def _walk(folder: Path, seen: set[Path], reason: str = "") -> Iterator[tuple[Path, str]]:
    """Each file, and why it is not looked at, if it is not."""
    if (place := folder.resolve()) in seen:  # Links may form a loop.
        return
    seen.add(place)
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: _natural(entry.name))
    inner = []
    for entry in entries:
        if entry.name.startswith((".", "~$")):
            yield folder / entry.name, "It is hidden."
        elif entry.is_dir():
            inner.append(folder / entry.name)
        else:
            yield folder / entry.name, reason
    for path in inner:
        if reason and not os.access(path, os.R_OK):
            yield path, reason
        elif path.name in SKIPPED_FOLDERS:
            yield from _walk(
                path, seen, reason or f"It lies in {path.name}, which holds no functional scans."
            )
        else:
            yield from _walk(path, seen, reason or "It lies among earlier results." * holds_results(path))


def holds_results(folder: Path) -> bool:
    return (folder / "summary.json").is_file() and (folder / "subjects.tsv").is_file()


def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def _telling_folders(names: list[Name]) -> dict[str, list[int]]:
    """For each stem that several folders hold, the levels at which those differ, from the file upwards."""
    folders = defaultdict(set)
    for name in names:
        folders[name.stem].add(name.path.parts[-2::-1])
    return {
        stem: [level for level, parts in enumerate(zip_longest(*homes)) if len(set(parts)) > 1]
        for stem, homes in folders.items()
        if len(homes) > 1
    }


def _id(name: Name, telling: dict[str, list[int]], studies: Counter[str]) -> str:
    """Where subjects' labels or files' names repeat, the folders tell the subjects apart."""
    if name.subject:
        study, subject, is_in_folder = name.person
        return "/".join([*study[-1:], subject]) if is_in_folder and studies[subject] > 1 else subject
    upwards = name.path.parts[-2::-1]
    folders = [upwards[level] for level in telling.get(name.stem, ()) if level < len(upwards)][:3]
    labelled = (part for part in upwards if part.startswith("sub-") and name.stem in telling)
    return next(labelled, "/".join([*reversed(folders), name.stem]))


def _owner(name: Name) -> tuple:
    """What a scan and its companions share: the folder, and the subject or else the start of the name."""
    start = name.subject or re.sub(r"_(desc-)?confounds.*|_(bold|timeseries)$", "", name.stem)
    return name.path.parts[:-1], start


def _candidates(names: list[Name], named: set[Path], found: Found) -> list[Name]:
    """The files that may be scans. A name alone rules one out only where it lies beside a better one."""
    promised = {name.person for name in names if name.subject and name.form}
    by_products = {name.suffix for name in names if not name.form and name.person in promised} - {""}
    owners = {_owner(name) for name in names if not name.accompanies and name.extension in READABLE}
    candidates = []
    for name in names:
        is_found = name.path not in named
        if name.extension == ".json" or (is_found and name.extension not in READABLE):
            reason = "Files of this kind hold no scan."
        elif name.suffix == "dseg":
            reason = "It describes an atlas."
        elif (name.accompanies and _owner(name) in owners) or (
            name.subject
            and not name.form
            and (name.person in promised or (is_found and name.suffix in by_products))
        ):
            reason = "Its name says that it is a by-product of a scan."
        elif promised and is_found and not name.subject and name.stem.partition("-")[0] in ABOUT_THE_STUDY:
            reason = "Its name says that it is about the study, and not one subject."
        else:
            candidates.append(name)
            continue
        found.passed[name.path] = reason
    return candidates


def _without_other_tasks(
    names: list[Name], named: set[Path], selection: Selection, found: Found
) -> list[Name]:
    tasks = [name.entities.get("task", "").lower() if name.subject else "" for name in names]
    rested = {name.person for name, task in zip(names, tasks, strict=True) if "rest" in task}
    if not rested or "task" in selection:
        return names
    for name, task in zip(names, tasks, strict=True):
        if task and "rest" not in task and (name.path not in named or name.person in rested):
            found.passed[name.path] = f"Its task is {name.entities['task']}, and there are resting scans."
    return [name for name in names if name.path not in found.passed]


def _companions(names: list[Name], named: set[Path]) -> dict[tuple, list[Name]]:
    """By owner. Those of a file that the user names need not be named too."""
    folders = {path.parent for path in named if path.parent.is_dir()}
    unnamed = [parse(path) for folder in folders for path in sorted(folder.iterdir()) if path not in named]
    beside = defaultdict(list)
    for name in (*names, *unnamed):
        if (
            name.accompanies
            or name.extension == ".json"
            or (name.form, name.extension) == ("timeseries", ".tsv")
        ):
            beside[_owner(name)].append(name)
    return beside


def _beside(name: Name, beside: dict[tuple, list[Name]]) -> dict[str, Path]:
    """Of each kind of companion, the one whose name agrees with the most of the scan's."""

    def agreement(other: Name) -> tuple[int, bool]:
        return len(name.entities.items() & other.entities.items()), other.entities.get("desc") == "filtered"

    companions = {}
    for other in sorted(beside.get(_owner(name), ()), key=agreement):
        kind = "sidecar" if other.extension == ".json" and other.stem == name.stem else other.accompanies
        if other.form and name.form == "matrix":
            kind = "timeseries"
        if kind and other.path != name.path and is_same_run(name, other):
            companions[kind] = other.path
    return companions
