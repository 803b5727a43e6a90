"""Recognising a model's training scans, from a digest that does not reveal them.

A band asks of 64 pairs of edges which is the stronger, and only its hash is kept. The pairs are about equal
in the training mean, so another scan, even of the same person, does not give all 64 answers. Saving a scan
again, as r or z or with fewer digits, changes few answers and leaves many bands whole. The hashes of all
scans are sorted together, so nothing ties one to a scan, a site or a diagnosis.
"""

from hashlib import blake2b

import numpy as np

from cortexserve.cohort import Cohort
from models.connectome.base import Arrays, ConnectomeModel
from models.connectome.fitting.splits import slices

# Two decimals change up to 2% of the answers, which leaves a quarter of the bands whole.
BANDS, PAIRS, FEWEST_MATCHES = 48, 64, 2
NEAR_IN_RANK = 4
FEWEST_EDGES = 45  # Fewer can be ordered in too few ways to tell scans apart.


def fit_digest(vectors: np.ndarray, mean: np.ndarray) -> Arrays:
    """The QC reference's entries for these training scans, whose mean edges are `mean`."""
    if len(mean) < FEWEST_EDGES:
        return {}
    random = np.random.default_rng(0)
    first = random.integers(len(mean) - NEAR_IN_RANK, size=(BANDS, PAIRS))
    pairs = np.argsort(mean)[np.array([first, first + random.integers(1, NEAR_IN_RANK + 1, first.shape)])]
    hashes = [_hashes(vectors[rows], pairs) for rows in slices(len(vectors))]
    return {"digest_pairs": pairs, "digest": np.unique(np.concatenate(hashes))}


def trained_on(model: ConnectomeModel, cohort: Cohort) -> list[bool | None]:
    """Whether the model was trained on each scan.

    A checkpoint without a digest cannot tell, and gives None, unless the scan is of none of its sites.
    """
    if not model.reference:
        return [False] * len(cohort)
    if "digest" not in model.reference:
        return [False if model.sites and name and name not in model.sites else None for name in cohort.sites]
    digest, hashes = model.reference["digest"], _hashes(cohort.vectors, model.reference["digest_pairs"])
    found = digest[np.minimum(np.searchsorted(digest, hashes), len(digest) - 1)] == hashes
    return (found.sum(axis=1) >= FEWEST_MATCHES).tolist()


def _hashes(vectors: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """(scans, bands). A missing edge counts as zero, since files hold it either way."""
    first, second = np.nan_to_num(vectors[:, pairs]).swapaxes(0, 1)
    hashed = b"".join(
        blake2b(bytes([number]) + band.tobytes(), digest_size=8).digest()
        for scan in np.packbits(first > second, axis=2)
        for number, band in enumerate(scan)
    )
    return np.frombuffer(hashed, "<i8").reshape(len(vectors), pairs.shape[1])
