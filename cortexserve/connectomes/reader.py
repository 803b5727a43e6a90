"""The one reader of connectome files, for the service, the command line and the trainer."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cortexserve.atlas import SCHAEFER, Atlas, atlas_for, parcel_count, schaefer100
from cortexserve.connectomes.cohort import Cohort, concatenate
from cortexserve.connectomes.conventions import check_options, standardise
from cortexserve.connectomes.discovery import ARRAYS, IMAGES, TABLES, Run, Scan, extension, find_scans
from cortexserve.connectomes.formats import images, motion, names
from cortexserve.connectomes.formats.arrays import read_arrays
from cortexserve.connectomes.formats.limits import MOST_BYTES
from cortexserve.connectomes.formats.tables import read_table
from cortexserve.connectomes.layouts import to_cohort
from cortexserve.errors import CortexServeError, InputError, Spelling, as_keyword


class Unreadable(NamedTuple):
    path: Path
    reason: str


@dataclass
class _Settings:
    atlas: Atlas | None
    values: str | None
    order: str
    atlas_image: Path | None
    tr: float | None
    confounds: bool
    limit: int
    parcel_names: dict[int, list[str]]

    @cached_property
    def parcel_image(self) -> images.ParcelImage | CortexServeError:
        """Loaded for the first image. A failure is kept too, so that a download is tried only once."""
        try:
            return images.load_parcel_image(self.atlas_image, MOST_BYTES)
        except CortexServeError as error:
            return error.within("The atlas image") if self.atlas_image else error


def read_connectomes(
    paths: Path | str | Sequence[Path | str],
    *,
    atlas: Atlas | None = None,
    values: str | None = None,
    order: str = "auto",
    atlas_image: Path | None = None,
    tr: float | None = None,
    confounds: bool = True,
    progress: Callable[[int, int], object] | None = None,
    limit: int = MOST_BYTES,
    exclude: Collection[Path] = (),
    strict: bool = False,
    spell: Spelling = as_keyword,
) -> tuple[Cohort, list[Unreadable]]:
    """The connectomes in files and folders, and the files that could not be read, each with its reason.

    Without `atlas`, the number of parcels is the one that most subjects have. `values` and `order` are as in
    `standardise`. `atlas_image`, `tr` and `confounds` apply to images. `progress(done, total)` is called
    after each scan. `limit` is the most bytes that one file may unpack to, and `exclude` names files to pass
    over, such as the phenotype table. A file's error is raised if `strict` is set or no file could be read.
    `spell` words the options that the reasons name.
    """
    check_options(values, order, atlas)
    if tr is not None and not 0.05 <= tr <= 20:
        raise InputError("The TR must be from 0.05 to 20 seconds. Give it with", option="tr", value="SECONDS")
    given = [Path(paths)] if isinstance(paths, (str, Path)) else [Path(path) for path in paths]
    try:
        scans = find_scans(given, [Path(path) for path in exclude])
    except OSError as error:
        raise InputError(f"A folder cannot be listed: {error.strerror}.", "unreadable_file") from error
    if not scans:
        raise InputError(
            f"No connectome files were found. They end in {', '.join(TABLES + ARRAYS + IMAGES)}."
        )
    settings = _Settings(atlas, values, order, atlas_image, tr, confounds, limit, {})
    failures: list[tuple[Path, CortexServeError]] = []

    def fail(path: Path, error: CortexServeError) -> None:
        if strict:
            raise error.within(path.name) from error
        failures.append((path, error.at(*error.places)))  # A traceback would keep the file's arrays.

    parts = []
    for done, scan in enumerate(scans, 1):
        runs = []
        for run in scan.runs:
            try:
                runs.append((run.path, _read_run(run, scan, settings)))
            except CortexServeError as error:
                fail(run.path, error)
        parts += _combined(runs)
        if progress:
            progress(done, len(scans))
    if not parts:
        raise failures[0][1].within(failures[0][0].name)

    widths: Counter[int] = Counter()
    for _, part in parts:
        widths[part.vectors.shape[1]] += len(part)
    width = max(widths, key=lambda edges: (widths[edges], edges == schaefer100().n_edges))
    for path, part in parts:
        if part.vectors.shape[1] != width:
            found, usual = parcel_count(part.vectors.shape[1]), parcel_count(width)
            fail(
                path,
                InputError(f"It has {found} parcels, and the others {usual}. Use one atlas.", "wrong_atlas"),
            )
    cohort = concatenate([part for _, part in parts if part.vectors.shape[1] == width])
    return cohort, [Unreadable(path, error.worded(spell)) for path, error in failures]


def _read_run(run: Run, scan: Scan, settings: _Settings) -> Cohort:
    kind, limit, cleaning = extension(run.path), settings.limit, None
    if run.problem:
        raise InputError(run.problem, "unusable_file")
    if not run.path.is_file():
        raise InputError("There is no such file or folder.", "unreadable_file")
    if kind in IMAGES:
        if isinstance(settings.parcel_image, CortexServeError):
            raise settings.parcel_image.with_traceback(None)
        confounds = run.companions.get("confounds") if settings.confounds else None
        content, cleaning = images.read_image(run.path, settings.parcel_image, confounds, settings.tr, limit)
    elif kind in ARRAYS:
        content = read_arrays(run.path, limit)
    elif kind in TABLES:
        content = read_table(run.path, settings.atlas or schaefer100(), limit)
    else:
        raise InputError(
            f"Files of this kind are not read. Use {', '.join(TABLES + ARRAYS + IMAGES)}.", "unreadable_file"
        )
    content.kind, content.values = content.kind or run.kind, content.values or run.values
    if content.kind == "timeseries" and content.array.ndim == 2:
        kept = motion.kept_volumes(run.companions, limit)
        if kept is not None and len(kept) == len(
            content.array
        ):  # XCP-D interpolated the volumes it censored.
            content.array = content.array[kept]
    cohort = to_cohort(content, scan.name, settings.atlas, settings.values, settings.order)
    _check_same_parcels(content.columns, cohort, settings.parcel_names)
    if len(cohort) == 1:
        if cleaning:
            cohort.read_as = [f"{cleaning}; {cohort.read_as[0]}"]
        if np.isnan(cohort.n_timepoints[0]):
            cohort.n_timepoints[0] = motion.scan_length(run.companions, limit)
        if np.isnan(cohort.mean_fd[0]):
            cohort.mean_fd[0] = motion.mean_displacement(run.companions, limit)
        if scan.session:
            cohort.phenotype["session"] = np.array([scan.session])
    return cohort


def _check_same_parcels(labels: list[str] | None, cohort: Cohort, seen: dict[int, list[str]]) -> None:
    """We know no order for another atlas's names, so all files must have them in one."""
    count = parcel_count(cohort.vectors.shape[1])
    if not labels or len(labels) != count or atlas_for(count).name == SCHAEFER or names.numbers_of(labels):
        return
    if seen.setdefault(count, labels) != labels:
        raise InputError(
            "Its parcel names, or their order, differ from the first file's. Use one order.", "wrong_atlas"
        )


def _combined(runs: list[tuple[Path, Cohort]]) -> list[tuple[Path, Cohort]]:
    """One subject's runs as one scan: the mean of their z, weighted by length where all lengths are known."""
    if len(runs) < 2 or len({run.vectors.shape for _, run in runs}) > 1 or len(runs[0][1]) > 1:
        return runs
    stack = concatenate([run for _, run in runs])
    weights = stack.n_timepoints if (stack.n_timepoints > 0).all() else np.ones(len(stack))
    atlas = atlas_for(parcel_count(stack.vectors.shape[1]))
    mean = standardise(
        vectors=[_weighted_mean(stack.vectors, weights)], atlas=atlas, values="z", order="upper"
    )
    scan = stack.take([0])
    scan.vectors = mean.vectors
    scan.n_timepoints[0] = stack.n_timepoints.sum()
    scan.mean_fd[:] = _weighted_mean(stack.mean_fd[:, None], weights)
    # Another run makes up for a missing parcel, but a run in no known order spoils the mean.
    doubts = [flag for flags in stack.flags for flag in flags if flag == "unknown_order"]
    scan.flags = [list(dict.fromkeys(mean.flags[0] + doubts))]
    scan.read_as = [f"mean of {len(stack)} runs: " + " | ".join(dict.fromkeys(stack.read_as))]
    return [(runs[0][0], scan)]


def _weighted_mean(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return weights @ np.nan_to_num(rows) / (weights @ ~np.isnan(rows))
