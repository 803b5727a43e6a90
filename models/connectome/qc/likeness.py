"""Whether a scan is of the kind that a model knows from the site that the scan names.

Pipelines differ most in their fine detail: the patterns across parcels that vary least, which smoothing,
parcellation and denoising decide. A model leans on those patterns, and they barely show in the edges. So a
scan's detail is set against that of the mean connectome of its site. That needs only the training mean and
the site's offset, which every checkpoint holds.
"""

import numpy as np

from cortexserve.atlas import parcel_count, to_matrices, to_vectors
from models.connectome.base import Arrays
from models.connectome.qc import reference as measures

# In deviations. Three standard normal measures lie this far out together once in 65,000 scans.
UNLIKE = 5.0
# A variance below this, where a parcel's is 1, is lost in the rounding of stored edges.
SMALLEST_VARIANCE = 0.02
# The detail of one pipeline's scans spreads by 0.1 to 0.15. The least spread lets another scanner pass for a
# model of one site; the greatest keeps a mixed group from passing everything.
LEAST_SPREAD, GREATEST_SPREAD = 0.15, 0.25
# The middle and spread for a checkpoint or stored site that has none. A scan has more detail than a mean.
USUAL_DETAIL = np.array([0.25, 0.2])
FOLDS = 5


def detail(mean: np.ndarray, edges: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The log variance along the weakest quarter of `mean`'s modes over that along its stronger half, for
    each scan, less the same for its `expected` edges. The top tenth, with the global signal, is left out."""
    count = parcel_count(len(mean))
    modes = np.linalg.eigh(to_matrices(np.tanh(mean.astype(float)), 1))[1]
    bands = modes[:, : max(count // 4, 1)], modes[:, count // 2 : max(count * 9 // 10, count // 2 + 1)]
    weights = np.column_stack([2 * to_vectors(band @ band.T) / band.shape[1] for band in bands])

    def contrast(vectors: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(1 + np.tanh(vectors) @ weights, 0) + SMALLEST_VARIANCE) @ [1, -1]

    return contrast(edges) - contrast(expected)


def held_out_detail(edges: np.ndarray, offsets: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    """Each training scan's detail along the modes of other subjects: a mean's weakest fit its own scans."""
    folds, found = np.unique(subjects, return_inverse=True)[1] % FOLDS, np.empty(len(edges))
    for fold in np.unique(folds):
        held = folds == fold
        mean = edges[~held].mean(axis=0)
        found[held] = detail(mean, edges[held], mean + offsets[held])
    return found


def summarise_detail(found: np.ndarray) -> Arrays:
    """The entry of a QC reference, or of a site, for its scans' detail."""
    (middle,), (spread,) = measures.robust(found[:, None], LEAST_SPREAD)
    return {"detail": np.array([middle, np.clip(spread, LEAST_SPREAD, GREATEST_SPREAD)])}


def departures(reference: Arrays, sites: list[Arrays], edges: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """(scans, 3): how far the global signal, pattern and detail lie from those of each scan's site.

    `measured` is from `reference.measures`. A site that was added has its own statistics. A training site
    has the training subjects', moved by its offset, and an empty one has them as they are.
    """
    mean, columns = reference["mean"], [measures.GLOBAL_SIGNAL, measures.PATTERN]
    expected = mean + site_offsets(sites, len(mean))
    moved = measured[:, columns]
    moved[:, 0] -= measures.global_signal(expected) - measures.global_signal(mean)
    moved[:, 1] = np.maximum(moved[:, 1], measures.pattern(edges, expected))
    found = np.column_stack([moved, detail(mean, edges, expected)])
    for row, site in enumerate(sites):
        group = site if "middle" in site else reference
        if group is site:
            found[row, :2] = measured[row, columns]
        middle, spread = group.get("detail", USUAL_DETAIL)
        found[row] = (found[row] - [*group["middle"][columns], middle]) / [*group["spread"][columns], spread]
    found[:, 1] = np.minimum(found[:, 1], 0)  # A clearer pattern than usual is no fault.
    return found


def site_offsets(sites: list[Arrays], edges: int) -> np.ndarray:
    """(scans, edges), zero for a site without one."""
    return np.array([site["offset"][0] if site else np.zeros(edges, np.float32) for site in sites])
