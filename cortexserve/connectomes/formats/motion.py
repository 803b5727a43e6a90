"""Head motion, scan length and confounds, from the files that pipelines write beside a scan."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cortexserve.connectomes.formats.cells import read_rows, to_number
from cortexserve.connectomes.formats.limits import check_size, parsing
from cortexserve.errors import InputError

# No global signal: the models are trained without its regression.
REGRESSORS = ("trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z", "white_matter", "csf")
DISPLACEMENT = "framewise_displacement"
# XCP-D filters breathing out of the motion, and censors by the result.
MOTION = (f"{DISPLACEMENT}_filtered", DISPLACEMENT, "mean_fd", "meanFD")


@dataclass
class Companions:
    """The files beside a scan, by kind. `used` gathers those that were read."""

    paths: Mapping[str, Path]
    limit: int
    used: dict[Path, None] = field(default_factory=dict)

    def _rows(self, kind: str) -> list[list[str]]:
        path = self.paths[kind]
        try:
            rows = [cells for _, cells in read_rows(path, self.limit)]
        except InputError as error:
            raise error.within(path.name) from error
        if len(rows) < 2:
            raise InputError("It needs a header and rows below it.", "wrong_shape").within(path.name)
        self.used[path] = None
        return rows

    def _columns(self, kind: str, *prefixes: str) -> dict[str, np.ndarray]:
        """The numeric columns whose names start with one of `prefixes`."""
        if kind not in self.paths:
            return {}
        header, *rows = self._rows(kind)
        return {
            name: np.array([to_number(row[place]) if place < len(row) else None for row in rows], float)
            for place, name in enumerate(name.strip() for name in header)
            if name.startswith(prefixes)
        }

    def stated(self, key: str) -> float:
        """A number in the JSON sidecar, or NaN."""
        if not (path := self.paths.get("sidecar")):
            return np.nan
        with parsing("beside a valid JSON sidecar"):
            check_size(path.stat().st_size, self.limit)
            number = float(json.loads(path.read_bytes()).get(key, "nan"))
        self.used[path] = None
        return number if 0 <= number < np.inf else np.nan

    def confounds(self, volumes: int) -> tuple[np.ndarray | None, int, str]:
        """fMRIPrep's regressors for the steady-state volumes, the volumes before those, and a description."""
        if "confounds" not in self.paths:
            return None, 0, "no confounds"
        file = self.paths["confounds"].name
        columns = self._columns("confounds", *REGRESSORS, "non_steady_state")
        names = [name for name in REGRESSORS if name in columns and np.isfinite(columns[name]).any()]
        if not names:
            text = f"It has none of fMRIPrep's columns {', '.join(REGRESSORS)}."
            raise InputError(text, "bad_confounds").within(file)
        regressors = np.column_stack([columns[name] for name in names])
        if len(regressors) != volumes or (np.abs(regressors) > 1e15).any():
            raise InputError(
                f"It must have a row of finite numbers for each of the {volumes} volumes, and has "
                f"{len(regressors)} rows. Give the confounds of this run, or use",
                "bad_confounds",
                option="confounds",
                value=False,
            ).within(file)
        unsteady = [column == 1 for name, column in columns.items() if name.startswith("non_")]
        skipped = int(np.cumprod(np.any(unsteady, axis=0)).sum())
        regressors = np.where(np.isnan(regressors), np.nanmean(regressors, axis=0), regressors)
        note = f"regressing {', '.join(names)}" + f", without the first {skipped} volumes" * (skipped > 0)
        return regressors[skipped:], skipped, note

    def kept_volumes(self) -> np.ndarray | None:
        """Which volumes XCP-D's censoring kept."""
        outliers = self._columns("outliers", DISPLACEMENT).get(DISPLACEMENT)
        return None if outliers is None else outliers == 0

    def scan_length(self) -> float:
        """The number of time points behind a matrix, or NaN."""
        if (kept := self.kept_volumes()) is not None:
            return float(kept.sum())
        return next(
            (len(self._rows(kind)) - 1 for kind in ("timeseries", "motion") if kind in self.paths), np.nan
        )

    def mean_displacement(self) -> float:
        """Mean framewise displacement in mm, over all volumes, or NaN."""
        for kind in ("motion", "confounds", "qc"):
            columns = self._columns(kind, *MOTION)
            for name in MOTION:
                known = columns[name][np.isfinite(columns[name])] if name in columns else []
                if len(known):
                    return float(np.mean(known))
        return self.stated("MeanFramewiseDisplacement")  # giga_connectome
