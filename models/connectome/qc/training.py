"""What a model keeps of its training scans, to tell later whether a scan is like them, or is one of them."""

import numpy as np

from cortexserve.cohort import Cohort
from models.connectome.base import Arrays, ConnectomeModel
from models.connectome.fitting.splits import subject_numbers
from models.connectome.networks import fill_edges
from models.connectome.qc import digest, faults, likeness

MOST_MEASURED = 250


def fit_recognition(model: ConnectomeModel, cohort: Cohort) -> Arrays:
    """Entries for the QC reference of a model that was fitted on `cohort`, and has its sites."""
    mean = model.reference["mean"]
    # Chosen by their values, so that the order of the cohort does not matter.
    rows = np.argsort(np.nan_to_num(cohort.vectors[:, 0]), kind="stable")[:: -(-len(cohort) // MOST_MEASURED)]
    sample = cohort.take(rows)
    edges = fill_edges(faults.without_flat_parcels(sample.vectors), mean, model.atlas)
    offsets = likeness.site_offsets([model.sites.get(name or "", {}) for name in sample.sites], len(mean))
    found = likeness.held_out_detail(edges, offsets, subject_numbers(sample))
    return likeness.summarise(edges, found) | digest.fit_digest(cohort.vectors, mean)


def trained_on(model: ConnectomeModel, cohort: Cohort) -> list[bool | None]:
    """Whether the model was trained on each scan.

    A checkpoint without a digest cannot tell, and gives None, unless the scan is of none of its sites.
    """
    if not model.reference:
        return [False] * len(cohort)
    if "digest" in model.reference:
        return digest.recognise(model.reference, cohort.vectors).tolist()
    return [False if model.sites and name and name not in model.sites else None for name in cohort.sites]
