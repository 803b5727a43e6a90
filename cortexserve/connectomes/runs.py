"""One run's file with its companions as a cohort, and several runs as one scan."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from cortexserve.atlas import Atlas, schaefer100
from cortexserve.connectomes.cohort import Cohort, concatenate
from cortexserve.connectomes.conventions import standardise
from cortexserve.connectomes.discovery import Run, Scan
from cortexserve.connectomes.discovery.filenames import ARRAYS, READABLE
from cortexserve.connectomes.edges import ROUNDING, symmetric_edges
from cortexserve.connectomes.formats import images, motion
from cortexserve.connectomes.formats.arrays import read_arrays
from cortexserve.connectomes.formats.content import Content
from cortexserve.connectomes.formats.limits import MOST_BYTES
from cortexserve.connectomes.formats.tables import read_table
from cortexserve.connectomes.layouts import to_cohort
from cortexserve.connectomes.values import VALUE_FLAGS
from cortexserve.errors import CortexServeError, InputError

SPOILING = ("unknown_order", *VALUE_FLAGS)


@dataclass
class Reader:
    """`named` has the columns that the user named, by role. `columns` gathers those that the files gave."""

    values: str | None
    order: str
    atlas_image: Path | None
    tr: float | None
    confounds: bool
    limit: int
    named: dict[str, str]
    columns: dict[str, str] = field(default_factory=dict)

    @cached_property
    def parcel_image(self) -> images.ParcelImage | CortexServeError:
        """Loaded for the first image. A failure is kept too, so that a download is tried only once."""
        try:
            return images.load_parcel_image(self.atlas_image, MOST_BYTES)
        except CortexServeError as error:
            return error.within("The atlas image") if self.atlas_image else error

    def read(self, run: Run, scan: Scan, atlas: Atlas | None) -> Cohort:
        if run.problem:
            raise run.problem.at()
        if not run.name.path.is_file():
            raise InputError("There is no such file or folder.", "unreadable_file")
        beside = motion.Companions(run.companions, self.limit)
        content, cleaning = self._content(run, beside, atlas)
        if run.name.subject and run.name.form == "timeseries" and content.array.ndim == 2:
            content.kind = content.kind or _unless_matrix(content.array)
        if run.name.measure.startswith(("pearsoncorrelation", "pearsonfisher", "fisher")):
            content.values = content.values or ("z" if "fisher" in run.name.measure else "r")
        if content.kind == "timeseries" and content.array.ndim == 2:
            kept = beside.kept_volumes()
            if kept is not None and len(kept) == len(content.array):  # XCP-D interpolates what it censors.
                content.array = content.array[kept]
        cohort, columns = to_cohort(content, scan.name, atlas, self.values, self.order, self.named)
        self.columns |= columns
        if len(cohort) == 1:
            cohort.read_as = [cleaning + cohort.read_as[0]]
            if np.isnan(cohort.n_timepoints[0]):
                cohort.n_timepoints[0] = beside.scan_length()
            if np.isnan(cohort.mean_fd[0]):
                cohort.mean_fd[0] = beside.mean_displacement()
            if scan.session:
                cohort.phenotype["session"] = np.array([scan.session])
        cohort.files = [[str(path) for path in (run.name.path, *beside.used)]] * len(cohort)
        return cohort

    def _content(self, run: Run, beside: motion.Companions, atlas: Atlas | None) -> tuple[Content, str]:
        path, extension = run.name.path, run.name.extension
        if extension in ARRAYS:
            return read_arrays(path, self.limit), ""
        if ".nii" not in extension:
            try:
                return read_table(path, atlas or schaefer100(), self.limit, self.named.values()), ""
            except InputError:
                if extension in READABLE:
                    raise
                raise InputError(
                    f"It is no table of numbers, and its name ends in none of {', '.join(READABLE)}.",
                    "no_connectome",
                ) from None
        image = images.open_scan(path, self.limit)
        if images.is_cifti(image):
            return images.read_cifti(image), ""
        if isinstance(self.parcel_image, CortexServeError):
            raise self.parcel_image.with_traceback(None)
        return images.read_image(image, self.parcel_image, beside, self.tr, self.confounds)


def _unless_matrix(array: np.ndarray) -> str | None:
    is_matrix = array.shape[0] == array.shape[1] and (
        symmetric_edges(array) is not None or np.allclose(array, array.T, atol=ROUNDING, equal_nan=True)
    )
    return None if is_matrix else "timeseries"


def combined(runs: list[Cohort]) -> list[Cohort]:
    """One subject's runs as one scan: the mean of their z, weighted by length where all lengths are known."""
    if len(runs) < 2 or any(len(run) > 1 for run in runs):
        return runs
    stack = concatenate(runs)
    weights = stack.n_timepoints if (stack.n_timepoints > 0).all() else np.ones(len(stack))
    mean = standardise(
        vectors=[_weighted_mean(stack.vectors, weights)], atlas=stack.atlas, values="z", order="upper"
    )
    scan = stack.take([0])
    scan.vectors = mean.vectors
    scan.n_timepoints[0] = stack.n_timepoints.sum()
    scan.mean_fd[:] = _weighted_mean(stack.mean_fd[:, None], weights)
    # Another run makes up for a missing parcel, but a run of other numbers spoils the mean.
    doubts = [flag for flags in stack.flags for flag in flags if flag in SPOILING]
    scan.flags = [list(dict.fromkeys(mean.flags[0] + doubts))]
    scan.read_as = [f"mean of {len(stack)} runs: " + " | ".join(dict.fromkeys(stack.read_as))]
    scan.files = [list(dict.fromkeys(file for files in stack.files for file in files))]
    return [scan]


def _weighted_mean(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return weights @ np.nan_to_num(rows) / (weights @ ~np.isnan(rows))
