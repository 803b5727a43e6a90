"""The review score, which ranks scans for a person to look at, from edges and scan length alone.

A wide reconstruction absorbs much of a broad fault, such as poor coverage. So this score averages three
standardised measures: the log error left by 8 and by 32 principal components, and how unevenly the parcels'
strongest edges depart from the training subjects'. Its arrays are entries of the QC reference.
"""

import numpy as np

from cortexserve.atlas import to_matrices
from models.connectome.base import Arrays
from models.connectome.qc.faults import strongest_links
from models.connectome.qc.reference import length_slope, log_length, robust

WIDTHS = (8, 32)


def fit_review(edges: np.ndarray, lengths: np.ndarray, components: np.ndarray) -> Arrays:
    """From training subjects' filled edges before any offset, and their leading principal components."""
    links = strongest_links(to_matrices(edges))
    fitted = {
        "review_mean": edges.mean(axis=0),
        "review_components": components[: max(WIDTHS)],
        "review_links": np.array([links.mean(axis=0), links.std(axis=0) + 0.01]),
    }
    measured = _measures(fitted, edges)
    slopes = np.array([length_slope(column, lengths) for column in measured.T])
    known = log_length(lengths)[~np.isnan(log_length(lengths))]
    fitted["review_slopes"] = slopes * bool(len(known))
    fitted["review_length"] = np.array([known.mean() if len(known) else 0])
    return fitted | {"review_scale": np.array(robust(_at_length(fitted, measured, lengths), 0.25))}


def review_scores(reference: Arrays, edges: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Higher is worse. It orders subjects; unlike `z`, it has no threshold."""
    middle, spread = reference["review_scale"]
    return ((_at_length(reference, _measures(reference, edges), lengths) - middle) / spread).mean(axis=1)


def _measures(reference: Arrays, edges: np.ndarray) -> np.ndarray:
    deviations = edges - reference["review_mean"]
    total, parts = np.square(deviations).sum(axis=1), np.square(deviations @ reference["review_components"].T)
    mean, spread = reference["review_links"]
    unevenness = ((strongest_links(to_matrices(edges)) - mean) / spread).std(axis=1)
    errors = [total - parts[:, :width].sum(axis=1) for width in WIDTHS]
    return np.log(np.maximum(np.column_stack([*errors, unevenness]), 1e-3))


def _at_length(reference: Arrays, measured: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """An unknown length counts as the training subjects' usual one."""
    longer = np.nan_to_num(log_length(lengths) - reference["review_length"])
    return measured - longer[:, None] * reference["review_slopes"]
