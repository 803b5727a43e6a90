"""The flags that a scan raises before any model sees it, and so which scans can be used at all."""

from typing import NamedTuple

import numpy as np

from cortexserve.atlas import Atlas, to_vectors
from cortexserve.cohort import Cohort
from cortexserve.connectomes.conventions import MOST_MISSING
from cortexserve.connectomes.values import VALUE_FLAGS, value_flag
from cortexserve.wire.flags import severity
from models.connectome.fitting.splits import slices
from models.connectome.qc import faults

# In mm: the usual limit for censoring a single volume, here exceeded on average.
HIGH_MOTION = 0.5
# In time points. Chance moves an edge by at least 1 / √(points − 3): by 0.1 in a short scan, and in one that
# is too short by 0.2, which is as much as people differ.
SHORT_SCAN, TOO_SHORT = 100, 30


class Screened(NamedTuple):
    """A scan's flags, those of reading first, and a mask of the parcels behind each parcel flag."""

    flags: list[str]
    parcels: dict[str, np.ndarray]


def usable(cohort: Cohort, atlas: Atlas | None = None) -> np.ndarray:
    """A mask of the scans that are not broken. Only they may enter a fit, offset, cluster or accuracy."""
    return np.array([severity(flags) != "broken" for flags in screened_flags(cohort, atlas)], bool)


def screened_flags(cohort: Cohort, atlas: Atlas | None = None) -> list[list[str]]:
    """Each scan's flags that need no model."""
    atlas = atlas or cohort.atlas
    pattern = faults.shared_pattern(cohort.vectors, atlas)
    return [one.flags for rows in slices(len(cohort)) for one in screen(cohort.take(rows), atlas, pattern)]


def screen(cohort: Cohort, atlas: Atlas, pattern: np.ndarray | None) -> list[Screened]:
    """`pattern` stands in for the geometry of an atlas that has none: see `faults.shuffled`."""
    vectors, lengths = cohort.vectors, cohort.n_timepoints
    absent, flat = faults.gaps(vectors)
    unknown = np.isnan(vectors)
    # A cohort that was built by hand has not been through the reader.
    values = np.array([value_flag(vector) or "" for vector in vectors])
    constant = values == "constant_edges"
    flat &= ~constant[:, None]
    lost = (unknown | to_vectors(flat[:, :, None] | flat[:, None])).mean(axis=1)
    raised = {
        **{flag: values == flag for flag in VALUE_FLAGS},
        "too_many_missing": lost > MOST_MISSING,
        "missing_edges": (unknown & ~to_vectors(absent[:, :, None] | absent[:, None])).any(axis=1),
        "shuffled_edges": faults.shuffled(vectors, atlas, pattern) & ~constant,
        "high_motion": cohort.mean_fd > HIGH_MOTION,
        "short_scan": (lengths >= TOO_SHORT) & (lengths < SHORT_SCAN),
        "too_short": (lengths > 0) & (lengths < TOO_SHORT),
    }
    found = []
    for row, given in enumerate(cohort.flags):
        masks = {"missing_parcel": absent[row], "flat_parcel": flat[row]}
        if "flat_parcel" in given and "missing_parcel" not in given:  # the reader has blanked them already
            masks["flat_parcel"] = masks.pop("missing_parcel") | flat[row]
        parcels = {flag: mask for flag, mask in masks.items() if mask.any()}
        flags = [*given, *parcels, *(flag for flag, scans in raised.items() if scans[row])]
        found.append(Screened(list(dict.fromkeys(flags)), parcels))
    return found
