"""Cohorts from files, and to the `.npz` that holds one."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cortexserve.connectomes.cohort import Cohort, Files
from cortexserve.connectomes.formats.arrays import VARIABLES
from cortexserve.connectomes.formats.columns import role_of
from cortexserve.connectomes.phenotype import Phenotype, describe_mismatches, join_phenotype, read_phenotype
from cortexserve.connectomes.reader import read_connectomes
from cortexserve.files import replacing

__all__ = ["Cohort", "Files", "read_cohort", "read_files", "write_cohort"]


def read_cohort(
    paths: Path | str | Sequence[Path | str], phenotype: Path | str | None = None, **options: Any
) -> Cohort:
    """The cohort in a cohort `.npz`, or in any files or folders that `read_connectomes` reads with `options`.

    This is for training, where a subject must not be left out unnoticed: an unreadable file is an error, and
    subjects and rows of `phenotype` that do not match are logged as a warning.
    """

    table, exclude = (read_phenotype(phenotype), [Path(phenotype)]) if phenotype else (None, [])
    files = read_files(paths, table, strict=True, exclude=[*exclude, *options.pop("exclude", ())], **options)
    for line in describe_mismatches(files):
        logging.getLogger(__name__).warning(line)
    return files.cohort


def read_files(
    paths: Path | str | Sequence[Path | str], table: Phenotype | None = None, **options: Any
) -> Files:
    """`read_connectomes` with `options`, joined to a phenotype table, with all that was left out."""
    cohort, failures = read_connectomes(paths, **options)
    cohort, rows, subjects = join_phenotype(cohort, table) if table else (cohort, [], [])
    cohort.ids = [_valid(name) for name in cohort.ids]
    cohort.sites = [site and _valid(site) for site in cohort.sites]
    unreadable = {_valid(str(path)): _valid(reason) for path, reason in failures}
    return Files(cohort, unreadable, rows, [_valid(name) for name in subjects])


def _valid(name: str) -> str:
    """A file's name need not be valid Unicode, and then could be written nowhere."""
    return name.encode(errors="replace").decode()


def write_cohort(path: Path | str, cohort: Cohort) -> None:
    """Write the `.npz` that `read_cohort` reads. `read_as` and `flags` are made afresh on reading."""

    arrays: dict[str, Any] = {
        "X": cohort.vectors,
        "y": cohort.labels,
        "site": np.array([site or "" for site in cohort.sites], str),
        "subject": np.array(cohort.ids, str),
        "n_timepoints": cohort.n_timepoints,
        "mean_fd": cohort.mean_fd,
    }
    for name, column in cohort.phenotype.items():
        # Under its own name such a column would be read back as something else, or be an option of `savez`.
        taken = name in (*VARIABLES, "file", "allow_pickle") or role_of(name) not in (
            None,
            "age",
            "sex",
            "session",
        )
        arrays[f"phenotype_{name}" if taken else name] = column
    with replacing(Path(path)) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)
