"""Finding the scans among files and folders, such as a pipeline's derivatives.

A pipeline writes each run many times over: several atlases and spaces, as a matrix, a time series and an
image. One file is chosen for each run, and the runs of one subject, session and task form one scan.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

TABLES = (".csv", ".tsv", ".txt", ".1d", ".dat", ".xlsx")
ARRAYS = (".npy", ".npz", ".mat")
IMAGES = (".nii.gz", ".nii")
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
RUN_ENTITIES = ("sub", "ses", "task", "acq", "ce", "rec", "dir", "run", "echo")
COPY_ENTITIES = ("seg", "atlas", "space", "cohort", "res", "den", "stat", "meas", "measure", "desc")
SUFFIX_RANKS = {"relmat": 0, "conmat": 0, "connectivity": 0, "timeseries": 1, "bold": 2}
BY_PRODUCT = re.compile(
    r"^(participants|ROI_OrderKey.*|ROI_CenterOfMass.*)$|_confounds$|desc-confounds_|^(sub|tpl|atlas|seg)-.*_("
    r"motion|outliers|design|qc|dseg|probseg|morph|events|scans|sessions|coverage|reho|alff|mixing|physio|boldmap|"
    r"boldref|sbref|mask|T1w|T2w|xfm|components|metrics)$|\.(dtseries|ptseries|pconn|[dp]scalar|dlabel)$"
)
SCHAEFER_100 = re.compile(
    r"4S156|(?<![1-9])100Parcels|2018100Parcels|Schaefer(2018)?(100|117)(?!\d)", re.IGNORECASE
)
DPABI = re.compile(r"(ROICorrelation_FisherZ|ROICorrelation|ROISignals)_(.+)")
DPABI_FORMATS = {
    "ROICorrelation_FisherZ": ("matrices", "z"),
    "ROICorrelation": ("matrices", "r"),
    "ROISignals": ("timeseries", None),
}


@dataclass
class Run:
    """A file to read, what its name says it holds, its companions by kind, and any reason to refuse it."""

    path: Path
    kind: str | None = None
    values: str | None = None
    companions: dict[str, Path] = field(default_factory=dict)
    problem: str | None = None


@dataclass
class Scan:
    """The runs that make one row of a cohort, or one file with any number of subjects."""

    name: str
    runs: list[Run]
    session: str = ""


def extension(path: Path) -> str:
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def stem(path: Path) -> str:
    return path.name[: len(path.name) - len(extension(path))]


def entities(path: Path) -> dict[str, str]:
    return dict(re.findall(r"(?:^|_)([a-z]+)-([^_]+)", stem(path)))


def _suffix(path: Path) -> str:
    return stem(path).rpartition("_")[2]


def _run_key(path: Path) -> tuple[Path, tuple[tuple[str, str], ...]]:
    """What all files of one run share. The folder counts: two studies may each have a sub-01."""
    named = entities(path)
    if "sub" not in named:
        return path.parent, (("", re.sub(r"_(desc-)?confounds.*|_bold$", "", stem(path))),)
    return path.parent, tuple((name, named[name]) for name in RUN_ENTITIES if name in named)


def _is_by_product(path: Path) -> bool:
    is_summary = stem(path).startswith("sub-") and _suffix(path) == "bold" and extension(path) not in IMAGES
    return (
        bool(BY_PRODUCT.search(stem(path)))
        or (is_summary and "stat" in entities(path))
        or path.suffix == ".json"
    )


def _is_derivative(path: Path) -> bool:
    """Only a name understood in full: `sub-01_pre_timeseries` is no copy of `sub-01_post_timeseries`."""
    keys = {word.partition("-")[0] for word in stem(path).split("_")[:-1]}
    return (
        path.name.startswith("sub-")
        and _suffix(path) in SUFFIX_RANKS
        and keys <= {*RUN_ENTITIES, *COPY_ENTITIES}
    )


def _walk(folder: Path) -> Iterator[Path]:
    seen, pending = set(), [folder]
    while pending:
        current = pending.pop()
        if current.resolve() in seen:  # Links may form a loop.
            continue
        seen.add(current.resolve())
        entries = [
            path for path in sorted(current.iterdir(), key=_natural) if not path.name.startswith((".", "~$"))
        ]
        folders = {path for path in entries if path.is_dir()}
        yield from (
            path for path in entries if path not in folders and extension(path) in TABLES + ARRAYS + IMAGES
        )
        pending += [
            path for path in reversed(entries) if path in folders and path.name not in SKIPPED_FOLDERS
        ]


def _natural(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]


def find_scans(paths: Sequence[Path], exclude: Collection[Path] = ()) -> list[Scan]:
    """The scans in `paths`, in the order given, and by name within a folder."""
    listed = [file for path in paths for file in (_walk(path) if path.is_dir() else [path])]
    unwanted = {path.resolve() for path in exclude}
    files = [path for path in dict.fromkeys(listed) if not unwanted or path.resolve() not in unwanted]
    data = [path for path in files if not _is_by_product(path)]
    companions = _companions({path.parent for path in data})
    has_rest = {path.parent for path in data if _is_derivative(path) and _is_rest(path)}

    groups: dict[tuple, list[Path]] = defaultdict(list)
    for path in data:
        if match := DPABI.fullmatch(stem(path)):
            groups["dpabi", path.parent, match[2]].append(path)
        elif not _is_derivative(path):
            groups["file", path].append(path)
        elif _is_rest(path) or path.parent not in has_rest:
            named = entities(path)
            groups["bids", path.parent, named.get("sub"), named.get("ses"), named.get("task")].append(path)

    scans = []
    stems = Counter(name for name, _ in {(stem(path), path.parent) for path in data})
    for (tool, *key), members in groups.items():
        first = members[0]
        if tool == "dpabi":
            formats = {prefix: path for path in members for prefix in DPABI.findall(stem(path))[0][:1]}
            best = next(prefix for prefix in DPABI_FORMATS if prefix in formats)
            scans.append(Scan(key[1], [Run(formats[best], *DPABI_FORMATS[best])]))
            continue
        runs = _choose_runs(members) if tool == "bids" else [Run(first)]
        for run in runs:
            run.companions |= companions.get(_run_key(run.path), {})
        scans.append(Scan(_name(first, stems[stem(first)] > 1), runs, entities(first).get("ses", "")))
    _tell_studies_apart(scans)
    if not scans:  # Alone, a by-product was probably meant as data.
        problem = "It is no connectome, but a file that a pipeline writes beside one. Give it with its scan."
        scans = [Scan(stem(path), [Run(path, problem=problem)]) for path in files]
    return scans


def _is_rest(path: Path) -> bool:
    return "rest" in entities(path).get("task", "rest").lower()


def _name(path: Path, is_shared: bool) -> str:
    """A subject's id. Where many folders hold a file of this name, the folders tell the subjects apart."""
    if "sub" in entities(path):
        return f"sub-{entities(path)['sub']}"
    if not is_shared:
        return stem(path)
    return next(
        (part for part in path.parts[-2::-1] if part.startswith("sub-")), f"{path.parent.name}/{stem(path)}"
    )


def _tell_studies_apart(scans: list[Scan]) -> None:
    """Two studies' sub-01 are two people, so each gets the name of its study's folder."""
    studies = defaultdict(set)
    homes = [
        next((up.parent for up in scan.runs[0].path.parents if up.name == scan.name), None) for scan in scans
    ]
    for scan, home in zip(scans, homes, strict=True):
        if home:
            studies[scan.name].add(home)
    for scan, home in zip(scans, homes, strict=True):
        if home and len(studies[scan.name]) > 1:
            scan.name = f"{home.name}/{scan.name}"


def _companions(folders: set[Path]) -> dict[tuple, dict[str, Path]]:
    found: dict[tuple, dict[str, Path]] = defaultdict(dict)
    for folder in folders:
        for path in sorted(folder.iterdir()) if folder.is_dir() else []:
            if path.suffix in (".tsv", ".csv") and "confounds" in path.name and _is_by_product(path):
                found[_run_key(path)]["confounds"] = path
            elif path.suffix in (".tsv", ".csv") and _suffix(path) in ("motion", "outliers", "qc"):
                found[_run_key(path)][_suffix(path)] = path
            elif path.name.endswith("_timeseries.json") and "confounds" not in path.name:
                found[_run_key(path)].setdefault("sidecar", path)
    return found


def _rank(path: Path) -> tuple[int, ...]:
    """Lowest for the file to read. Files that tie differ only in their space or their denoising."""
    named, name = entities(path), stem(path)
    has_atlas = "seg" in named or "atlas" in named
    space = named.get("space", "")
    return (
        0 if SCHAEFER_100.search(name) else 2 if has_atlas else 1 + 2 * (_suffix(path) == "bold"),
        not _is_pearson(path),
        SUFFIX_RANKS[_suffix(path)],
        "17Networks" in name,
        bool(re.search(r"volumes|smooth|AROMA", named.get("desc", ""), re.IGNORECASE)),
        0 if space.startswith("MNI152NLin6") else 1 if space.startswith("MNI") else 2,
    )


def _is_pearson(path: Path) -> bool:
    measure = (
        entities(path).get("stat") or entities(path).get("meas") or entities(path).get("measure") or "pearson"
    )
    return _suffix(path) == "timeseries" or measure.lower().startswith(("pearson", "correlation"))


def _choose_runs(files: list[Path]) -> list[Run]:
    by_run = defaultdict(list)
    for path in files:
        by_run[frozenset(_run_key(path)[1])].append(path)
    runs = []
    for key, candidates in by_run.items():
        # XCP-D also writes all runs joined, under the same name without `run`, which would count them twice.
        if any(key < other and {name for name, _ in other - key} <= {"run", "dir"} for other in by_run):
            continue
        best = min(candidates, key=lambda path: (_rank(path), _natural(path)))
        run = Run(best, "timeseries" if _suffix(best) == "timeseries" else None)
        if _suffix(best) == "relmat":
            run.values = "r" if re.search(r"-pearsoncorrelation_", best.name.lower()) else None
        series = [path for path in candidates if _suffix(path) == "timeseries" and extension(path) == ".tsv"]
        run.companions = {"timeseries": min(series, key=_rank)} if series else {}
        rivals = [path for path in candidates if _rank(path) == _rank(best) and _rank(best)[0] != 2]
        space = entities(best).get("space", "MNI")
        if len({entities(path).get("desc") for path in rivals}) > 1:
            run.problem = "This run was denoised in several ways. Give the files of one, as in *desc-NAME*."
        elif not _is_pearson(best):
            run.problem = "Its name says that it is not Pearson's correlation. Give that, or the time series."
        elif extension(best) in IMAGES and not space.startswith("MNI"):
            run.problem = "Its name says that it is not in MNI space. Give the image in MNI152NLin6Asym."
        runs.append(run)
    return runs
