"""Connectomes on their way to the service: arrays or files, as one upload."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from cortexserve.atlas import atlas_for
from cortexserve.cohort import Cohort, write_cohort
from cortexserve.connectomes.conventions import standardise
from cortexserve.connectomes.discovery import find_scans
from cortexserve.connectomes.discovery.choices import Selection
from cortexserve.errors import InputError, LimitError
from cortexserve.wire import limits
from cortexserve.wire.connectomes import FileUse, Order, Values

# The rest of a body is room for what is known about the subjects.
UPLOAD_BYTES = limits.BINARY_BYTES - 16 * limits.MIB
_DIMENSIONS = {"vectors": 2, "matrices": 3, "timeseries": 3}

Part = tuple[str, tuple[str, bytes]]


class Subjects(TypedDict, total=False):
    """`matrices` or `timeseries` (time × parcels) may stand in for vectors; NaN is missing. `site` names the
    site of all, and the other lists have one entry for each subject. `labels` is 1 for ASD."""

    matrices: ArrayLike
    timeseries: ArrayLike | Sequence[ArrayLike]
    values: Values
    order: Order
    ids: Sequence[str]
    site: str
    sites: Sequence[str | None]
    n_timepoints: ArrayLike
    mean_fd: ArrayLike
    labels: ArrayLike


def as_cohort(data: Cohort | ArrayLike | None, given: Subjects, parcels: int) -> Cohort:
    """The subjects in the cohort's convention, by the same code that the service reads JSON with."""
    facts: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if unknown := facts.keys() - Subjects.__annotations__.keys():
        raise InputError(
            f"There is no option {min(unknown)}. Choose from {', '.join(Subjects.__annotations__)}."
        )
    reading = {name: facts.pop(name) for name in (*_DIMENSIONS, "values", "order") if name in facts}
    try:
        if not isinstance(data, Cohort):
            reading |= {} if data is None else {"vectors": data}
            for kind in _DIMENSIONS.keys() & reading.keys():
                reading[kind] = _as_subjects(reading[kind], _DIMENSIONS[kind])
            data = standardise(**reading, atlas=atlas_for(parcels))
        elif reading:
            raise InputError(f"A Cohort is in the service's convention already: leave out {min(reading)}.")
        return _with_facts(data, facts)
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"The subjects must be arrays of numbers, or a Cohort ({error}).") from error


def _as_subjects(arrays: Any, dimensions: int) -> Any:
    if isinstance(arrays, str | Path):
        raise InputError("For files, pass client.read(PATH).cohort.")
    arrays = arrays if isinstance(arrays, list | tuple) else np.asarray(arrays)
    return [arrays] if len(arrays) and np.ndim(arrays[0]) == dimensions - 2 else arrays


def _with_facts(cohort: Cohort, facts: dict[str, Any]) -> Cohort:
    if "site" in facts and "sites" in facts:
        raise InputError("Give site or sites, not both.")
    if "site" in facts:
        facts["sites"] = [facts.pop("site")] * len(cohort)
    if np.ndim(facts.get("n_timepoints", [])) == 0:
        facts["n_timepoints"] = [facts["n_timepoints"]] * len(cohort)
    for name, column in facts.items():
        if isinstance(column, str) or len(column) != len(cohort):
            raise InputError(f"There are {len(cohort):,} subjects, so {name} must list as many entries.")
    if "ids" in facts:
        facts["ids"] = [str(name) for name in facts["ids"]]
    if "sites" in facts:
        facts["sites"] = [None if site is None or site != site else str(site) for site in facts["sites"]]
    cohort = replace(cohort, **facts)
    if not np.isin(np.nan_to_num(cohort.labels), (0, 1)).all():
        raise InputError("labels must be 1 for ASD and 0 for a control, or NaN if unknown.")
    if not len(cohort):
        raise InputError("Give at least one subject.")
    return cohort


def request_size(cohort: Cohort) -> int:
    """How many of these subjects fit in one request."""
    return min(limits.SUBJECTS, UPLOAD_BYTES // (4 * cohort.vectors.shape[1]))


def pack_cohort(cohort: Cohort) -> Part:
    """A cohort file, which holds far more than the subjects of a JSON body. It leaves the ids here."""
    if len(cohort) > request_size(cohort):
        raise LimitError(f"This takes at most {request_size(cohort):,} subjects: use `cortexserve cohort`.")
    vectors = cohort.vectors.astype(np.float32)
    for row, flags in enumerate(cohort.flags):
        # Reading blanks a parcel of zeros, which the service would then call missing instead.
        if "flat_parcel" in flags and not {"missing_parcel", "missing_edges"} & set(flags):
            vectors[row] = np.nan_to_num(vectors[row])
    numbers = [str(row + 1) for row in range(len(cohort))]
    with tempfile.TemporaryDirectory(prefix="cortexserve-") as folder:
        write_cohort(path := Path(folder, "cohort.npz"), replace(cohort, ids=numbers, vectors=vectors))
        return "files", (path.name, path.read_bytes())


def pack_files(
    paths: Sequence[Path], others: dict[str, Path], selection: Selection
) -> tuple[list[Part], dict[str, str], list[FileUse]]:
    """The files under `paths` that the reader needs, and then `others`, by field.

    With them come the path of each name that is sent, and the account of the files that are not.
    """
    try:
        found = find_scans(paths, list(others.values()), selection)
        runs = [run for scan in found.scans for run in scan.runs]
        files = dict.fromkeys(path for run in runs for path in (run.name.path, *run.companions.values()))
        if not files:
            raise InputError("No connectome files were found there.")
        if sum(path.stat().st_size for path in (*files, *others.values())) > UPLOAD_BYTES:
            raise LimitError("These files are too large to upload.")
        # The reader takes a file's subject from its folders too, where its name does not tell.
        root = Path(os.path.commonpath([path.parent.resolve() for path in files])).parent
        sent = [
            ("files", (path.parent.resolve() / path.name).relative_to(root).as_posix(), path)
            for path in files
        ]
        sent += [(field, path.name, path) for field, path in others.items()]
        parts = [(field, (name, path.read_bytes())) for field, name, path in sent]
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.", "unreadable_file") from error
    unsent = [
        FileUse(str(path), "passed_over", "", why) for path, why in found.passed.items() if path not in files
    ]
    return parts, {name: str(path) for _, name, path in sent}, unsent
