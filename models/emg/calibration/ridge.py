"""The readout fit: each muscle's scale, and a ridge on what the decoder's own prediction leaves."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from models.emg.decoder import Readout
from models.emg.levels import levels

FOLDS = 5
# Penalties, as seconds of data that the prior is worth, for features of total variance 1.
PRIOR_SECONDS = np.logspace(-1, 3, 9)
# A minute of data picks its penalty poorly, so the fits are averaged: a penalty whose cross-validated
# error is this share above the best gets 1/e of the best one's weight.
ERROR_TOLERANCE = 0.025
# The prediction keeps the labels' full spread if it correlates this well with them, and less below.
TRUSTED_CORRELATION = 0.5


class Ridge(NamedTuple):
    """`unseen` is the readout's cross-validated output, and `penalty` the middle of those it averages."""

    readout: Readout
    unseen: np.ndarray
    penalty: float


def fit_ridge(features: np.ndarray, prediction: np.ndarray, emg: np.ndarray, bin_size_s: float) -> Ridge:
    """Fit on consecutive bins with no missing EMG. The result does not depend on the unit of any muscle."""
    joined = np.concatenate([features, prediction, emg], axis=1, dtype=float)
    centre = joined.mean(axis=0)
    joined -= centre
    folds = [slice(*ends) for ends in pairwise(np.linspace(0, len(joined), FOLDS + 1).astype(int))]
    products = [joined[fold].T @ joined[fold] for fold in folds]
    all_products = np.sum(products, axis=0)
    count = features.shape[1]
    penalties = PRIOR_SECONDS / bin_size_s * (np.trace(all_products[:count, :count]) / len(joined) + 1e-12)

    fits, errors = [], np.zeros(len(penalties))
    spread = np.maximum(joined[:, -emg.shape[1] :].var(axis=0), np.finfo(np.float32).tiny)
    for fold, product in zip(folds, products, strict=True):
        bins = len(joined) - len(joined[fold])
        mean = -joined[fold].sum(axis=0) / bins
        fits.append(
            _fit(all_products - product - bins * np.outer(mean, mean), mean + centre, count, penalties)
        )
        scale, weights, bias = fits[-1]
        estimates = features[fold] @ weights + prediction[fold] * scale + bias[:, None]
        errors += ((estimates - emg[fold]) ** 2 / spread).sum(axis=(1, 2))
    shares = np.exp((errors.min() - errors) / (ERROR_TOLERANCE * errors.min() + 1e-12))
    shares /= shares.sum()

    def averaged(fit: tuple[np.ndarray, ...], labels: np.ndarray) -> Readout:
        scale, weights, bias = fit
        return Readout(scale, np.tensordot(shares, weights, 1), shares @ bias, *levels(labels)[1:])

    unseen = [
        averaged(fit, np.delete(emg, fold, axis=0))(features[fold], prediction[fold])
        for fit, fold in zip(fits, folds, strict=True)
    ]
    readout = averaged(_fit(all_products, centre, count, penalties), emg)
    return Ridge(readout, np.concatenate(unseen), float(np.exp(shares @ np.log(penalties))))


def _fit(
    products: np.ndarray, mean: np.ndarray, count: int, penalties: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From the centred cross-products and the mean of [features, prediction, EMG], with `count` features.

    Returns the scale (muscles,), weights (penalties, features, muscles) and bias (penalties, muscles).
    """
    muscles = (len(mean) - count) // 2
    own, labels = slice(count, count + muscles), slice(count + muscles, None)
    own_squares, label_squares = np.maximum(products.diagonal(), 0)[count:].reshape(2, -1)
    varies = own_squares > 1e-9
    slope = np.divide(products[own, labels].diagonal(), own_squares, out=np.zeros(muscles), where=varies)
    full = np.sqrt(np.divide(label_squares, own_squares, out=np.zeros(muscles), where=varies))
    scale = np.clip(slope / TRUSTED_CORRELATION, 0, full)

    variances, axes = np.linalg.eigh(products[:count, :count])
    along_axes = axes.T @ (products[:count, labels] - products[:count, own] * scale)
    weights = axes @ (along_axes / (np.maximum(variances, 0) + penalties[:, None])[..., None])
    return scale, weights, mean[labels] - mean[own] * scale - mean[:count] @ weights
