"""Finding scans that were entered more than once."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from models.connectome.fitting.splits import slices
from models.connectome.qc import Assessment

# In Fisher z. Rounding to two decimals moves edges by 0.003; two scans of one person differ by 0.1 or more.
LARGEST_DIFFERENCE = 0.02
SKETCH_WIDTH = 16


def find_duplicates(vectors: np.ndarray) -> list[list[int]]:
    """Groups of rows whose edges differ by less than LARGEST_DIFFERENCE, as a root mean square.

    Random projections keep distances, so a tree over a few of them proposes the only pairs worth comparing.
    """
    if len(vectors) < 2:
        return []
    edges = vectors.shape[1]
    projection = np.random.default_rng(0).standard_normal((edges, SKETCH_WIDTH), np.float32)
    sketches = np.vstack([np.nan_to_num(vectors[rows]) @ projection for rows in slices(len(vectors))])
    tree, radius = KDTree(sketches), 2 * LARGEST_DIFFERENCE * (edges * SKETCH_WIDTH) ** 0.5
    free, groups = np.ones(len(vectors), bool), []
    for row, sketch in enumerate(sketches):
        if not free[row]:
            continue
        free[row], vector = False, np.nan_to_num(vectors[row])
        copies = [
            other
            for other in tree.query_ball_point(sketch, radius, return_sorted=True)
            if free[other]
            and np.square(np.nan_to_num(vectors[other]) - vector).mean() < LARGEST_DIFFERENCE**2
        ]
        if copies:
            free[copies] = False
            groups.append([row, *copies])
    return groups


def flag_duplicates(assessments: Sequence[Assessment], vectors: np.ndarray) -> list[list[int]]:
    """Flag every member of each group, since none is known to be the original, and return the groups."""
    groups = find_duplicates(vectors)
    for row in (row for group in groups for row in group):
        if "duplicate" not in assessments[row].flags:
            assessments[row].flags.append("duplicate")
    return groups
