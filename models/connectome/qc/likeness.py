"""Whether a scan is of the kind that a model knows from the site that the scan names.

Pipelines differ most in their fine detail: the patterns across parcels that vary least, which smoothing,
parcellation and denoising decide. A model leans on those patterns, and they barely show in the edges. So a
scan's detail is set against that of the mean connectome of its site. That needs only the training mean and
the site's offset, which every checkpoint holds. A scan with less detail than the training scans shows that
along weak modes of its own, not theirs, so its volume is set against theirs too.
"""

import numpy as np

from cortexserve.atlas import parcel_count, to_matrices, to_vectors
from cortexserve.cohort import Cohort
from models.connectome.base import Arrays, ConnectomeModel
from models.connectome.fitting.sample import person_numbers
from models.connectome.fitting.splits import slices
from models.connectome.networks import fill_edges
from models.connectome.qc import digest, faults
from models.connectome.qc import reference as measures

# In deviations. Four standard normal measures lie this far out together once in 20,000 scans.
UNLIKE = 5.0
# A variance below this, where a parcel's is 1, is lost in the rounding of stored edges.
SMALLEST_VARIANCE = 0.02
# The detail of one pipeline's scans spreads by 0.1 to 0.15. The least spread lets another scanner pass for a
# model of one site; the greatest keeps a mixed group from passing everything.
LEAST_SPREAD, GREATEST_SPREAD = 0.15, 0.25
# For a checkpoint or stored site that lacks these statistics. A scan has more detail than a mean.
USUAL_DETAIL, ANY_VOLUME = np.array([0.25, 0.2]), np.array([-np.inf, np.inf])
# Volume follows scan length, so a scan counts only by how far it lies outside the range that is known.
VOLUME_RANGE, VOLUME_STEP = (0.02, 0.98), 0.15
FOLDS, MOST_MEASURED = 5, 250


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


def fit_recognition(model: ConnectomeModel, cohort: Cohort) -> Arrays:
    """The QC reference's entries that tell whether a scan is like the training `cohort`, or is one of it.

    The model must have its sites. A scan's detail is taken along the modes of other subjects, since a mean's
    weakest fit its own scans.
    """
    mean, sample = model.reference["mean"], cohort.take(faults.some_rows(cohort.vectors, MOST_MEASURED))
    edges = fill_edges(faults.without_flat_parcels(sample.vectors), mean, model.atlas)
    offsets = _offsets([model.sites.get(name or "", {}) for name in sample.sites], len(mean))
    folds, details = person_numbers(sample) % FOLDS, np.empty(len(edges))
    for fold in np.unique(folds):
        held = folds == fold
        of_others = edges[~held].mean(axis=0)
        details[held] = detail(of_others, edges[held], of_others + offsets[held])
    return summarise(edges, details) | digest.fit_digest(cohort.vectors, mean)


def volume(edges: np.ndarray) -> np.ndarray:
    """The mean log eigenvalue of each scan's correlations: low where few signals are independent."""
    matrices = to_matrices(np.tanh(edges), 1 + SMALLEST_VARIANCE)
    return np.linalg.slogdet(matrices)[1].clip(min=-1e6) / matrices.shape[-1]


def summarise(edges: np.ndarray, details: np.ndarray) -> Arrays:
    """The entries of a QC reference, or of a site, for its scans."""
    (middle,), (spread,) = measures.robust(details[:, None], LEAST_SPREAD)
    volumes = np.concatenate([volume(edges[rows]) for rows in slices(len(edges))])
    return {
        "detail": np.array([middle, np.clip(spread, LEAST_SPREAD, GREATEST_SPREAD)]),
        "volume": np.quantile(volumes, VOLUME_RANGE),
    }


def departures(reference: Arrays, sites: list[Arrays], edges: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """(scans, 4): how far the global signal, pattern, detail and volume lie from those of each scan's site.

    `measured` is from `reference.measures`. A site that was added has its own statistics. A training site
    has the training subjects', moved by its offset, and an empty one has them as they are.
    """
    mean, columns = reference["mean"], [measures.GLOBAL_SIGNAL, measures.PATTERN]
    expected = mean + _offsets(sites, len(mean))
    moved = measured[:, columns]
    moved[:, 0] -= measures.global_signal(expected) - measures.global_signal(mean)
    moved[:, 1] = np.maximum(moved[:, 1], measures.pattern(edges, expected))
    details, volumes, found = detail(mean, edges, expected), volume(edges), np.empty((len(edges), 4))
    for row, site in enumerate(sites):
        group, values = (site, measured[row, columns]) if "middle" in site else (reference, moved[row])
        middle, spread = group.get("detail", USUAL_DETAIL)
        found[row, :2] = (values - group["middle"][columns]) / group["spread"][columns]
        found[row, 2] = (details[row] - middle) / spread
        found[row, 3] = (volumes[row] - volumes[row].clip(*group.get("volume", ANY_VOLUME))) / VOLUME_STEP
    found[:, 1] = np.minimum(found[:, 1], 0)  # A clearer pattern than usual is no fault.
    return found


def _offsets(sites: list[Arrays], edges: int) -> np.ndarray:
    """(scans, edges), zero for a site without one."""
    return np.array([site["offset"][0] if site else np.zeros(edges, np.float32) for site in sites])
