"""Head motion, scan length and confounds, from the files that pipelines write beside a scan."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from cortexserve.connectomes.formats.cells import read_rows, to_number
from cortexserve.connectomes.formats.limits import check_size, parsing
from cortexserve.errors import InputError

# No global signal: the models are trained without its regression.
REGRESSORS = ("trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z", "white_matter", "csf")
DISPLACEMENT = "framewise_displacement"


def _columns(path: Path, limit: int, prefixes: tuple[str, ...]) -> dict[str, np.ndarray]:
    """The numeric columns of a pipeline's table whose names start with one of `prefixes`."""
    try:
        rows = [cells for _, cells in read_rows(path, limit)]
    except InputError as error:
        raise error.within(path.name) from error
    if len(rows) < 2:
        raise InputError(f"{path.name} needs a header and rows below it.", "wrong_shape")
    return {
        name: np.array([to_number(row[place]) if place < len(row) else None for row in rows[1:]], float)
        for place, name in enumerate(name.strip() for name in rows[0])
        if name.startswith(prefixes)
    }


def read_confounds(path: Path, volumes: int, limit: int) -> tuple[np.ndarray, int, str]:
    """fMRIPrep's regressors for the steady-state volumes, the volumes before those, and a description."""
    columns = _columns(path, limit, (*REGRESSORS, "non_steady_state"))
    names = [name for name in REGRESSORS if name in columns and np.isfinite(columns[name]).any()]
    if not names:
        raise InputError(
            f"{path.name} has none of fMRIPrep's columns {', '.join(REGRESSORS)}.", "bad_confounds"
        )
    regressors = np.column_stack([columns[name] for name in names])
    if len(regressors) != volumes or (np.abs(regressors) > 1e15).any():
        raise InputError(
            f"{path.name} must have a row of finite numbers for each of the {volumes} volumes, and has "
            f"{len(regressors)} rows. Give the confounds of this run, or use",
            "bad_confounds",
            option="confounds",
            value=False,
        )
    unsteady = sum(
        (column == 1 for name, column in columns.items() if name.startswith("non_")), np.zeros(volumes)
    )
    skipped = int(np.cumprod(unsteady > 0).sum())
    regressors = np.where(np.isnan(regressors), np.nanmean(regressors, axis=0), regressors)
    note = f"regressing {', '.join(names)}" + f", without the first {skipped} volumes" * (skipped > 0)
    return regressors[skipped:], skipped, note


def kept_volumes(companions: Mapping[str, Path], limit: int) -> np.ndarray | None:
    """Which volumes XCP-D's censoring kept."""
    if "outliers" not in companions:
        return None
    outliers = _columns(companions["outliers"], limit, (DISPLACEMENT,)).get(DISPLACEMENT)
    return None if outliers is None else outliers == 0


def scan_length(companions: Mapping[str, Path], limit: int) -> float:
    """The number of time points behind a matrix, or NaN."""
    if (kept := kept_volumes(companions, limit)) is not None:
        return float(kept.sum())
    for kind in ("timeseries", "motion"):
        if kind in companions:
            return float(sum(1 for _ in read_rows(companions[kind], limit)) - 1)
    return np.nan


def mean_displacement(companions: Mapping[str, Path], limit: int) -> float:
    """Mean framewise displacement in mm, over all volumes, or NaN."""
    for kind in ("motion", "confounds", "qc"):
        if kind in companions:
            columns = _columns(companions[kind], limit, (DISPLACEMENT, "mean_fd", "meanFD"))
            for name in (DISPLACEMENT, "mean_fd", "meanFD"):
                known = columns[name][np.isfinite(columns[name])] if name in columns else []
                if len(known):
                    return float(np.mean(known))
    if "sidecar" in companions:  # giga_connectome
        with parsing("beside a valid JSON sidecar"):
            check_size(companions["sidecar"].stat().st_size, limit)
            mean = float(
                json.loads(companions["sidecar"].read_bytes()).get("MeanFramewiseDisplacement", "nan")
            )
        return mean if 0 <= mean < np.inf else np.nan
    return np.nan
