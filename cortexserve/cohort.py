"""Cohorts from files, and to the `.npz` that holds one."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cortexserve.connectomes.cohort import Cohort, Files
from cortexserve.connectomes.formats.arrays import ATLAS_VARIABLES, RENAMED, VARIABLES
from cortexserve.connectomes.formats.columns import ROLES, columns_for
from cortexserve.connectomes.phenotype import AS_TABLE, describe_mismatches
from cortexserve.connectomes.reader import read_files
from cortexserve.files import replacing

__all__ = ["Cohort", "Files", "read_cohort", "read_files", "write_cohort"]


def read_cohort(
    paths: Path | str | Sequence[Path | str], phenotype: Path | str | None = None, **options: Any
) -> Cohort:
    """The cohort in a cohort `.npz`, or in any files or folders that `read_files` reads with `options`.

    This is for training, where a subject must not be left out unnoticed: an unreadable file is an error, and
    subjects and rows that do not match, or a table found among the scans, are logged as a warning.
    """

    files = read_files(paths, phenotype, strict=True, **options)
    if (
        files.rows_without_subject
        or files.subjects_without_row
        or (not phenotype and any(use.detail == AS_TABLE for use in files.account))
    ):
        logging.getLogger(__name__).warning("\n".join(describe_mismatches(files)))
    return files.cohort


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
    if atlas := cohort.named_atlas:
        parts = zip(ATLAS_VARIABLES, (atlas.parcels, atlas.networks, atlas.centroids), strict=True)
        arrays |= {name: np.array(part) for name, part in parts if part is not None}
    for name, column in cohort.phenotype.items():
        # Under its own name such a column would be read back as something else, or be an option of `savez`.
        taken = (
            name.startswith(RENAMED)
            or name in (*VARIABLES, *ATLAS_VARIABLES, "file", "allow_pickle")
            or any(columns_for(role, [name]) for role in ROLES.keys() - {"age", "sex", "session"})
        )
        arrays[RENAMED + name if taken else name] = column
    with replacing(Path(path)) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)
