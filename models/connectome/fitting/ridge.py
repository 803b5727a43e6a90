"""A calibrated ridge classifier whose time and memory are linear in the number of subjects."""

import numpy as np

# In units of the subjects' mean squared norm, so that they suit any atlas and any scale of features.
PENALTIES = np.array([1.0, 3.0, 9.0])
TOLERANCE, MOST_ROUNDS = 1e-3, 200


def solve_ridges(
    features: np.ndarray, targets: np.ndarray, used: np.ndarray, penalty: np.ndarray
) -> np.ndarray:
    """Weights (problems, features) by conjugate gradients, all problems in one pass over the features.

    `targets` and the mask `used` are (problems, subjects); `penalty` is (problems,), in PENALTIES' units.
    """
    mean_square = max(float(np.einsum("ij,ij->i", features, features).mean()), 1e-12)
    ridge = (penalty[:, None] * mean_square).astype(np.float32)
    residual = (targets * used).astype(np.float32) @ features
    weights, direction = np.zeros_like(residual), residual.copy()
    size = start = _dot(residual, residual)
    for _ in range(MOST_ROUNDS):
        if (size <= TOLERANCE**2 * start).all():
            break
        product = (direction @ features.T * used) @ features + ridge * direction
        step = size / (_dot(direction, product) + 1e-30)
        weights += step * direction
        residual -= step * product
        size, previous = _dot(residual, residual), size
        direction = residual + size / (previous + 1e-30) * direction
    return weights


def fit_score(features: np.ndarray, labels: np.ndarray, folds: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Weights and then a bias that turn centred `features` into log-odds. NaN labels are left out.

    The penalty and the calibration come from predictions for each of `folds` by the others. Labels are
    centred within `groups`, the sites whose means left the features; otherwise a held-out label would show
    through its site's mean.
    """
    labelled = ~np.isnan(labels)
    used = np.array([labelled & (folds != fold) for fold in range(folds.max() + 1)] + [labelled])
    targets = np.zeros(used.shape)
    for target, rows in zip(targets, used, strict=True):
        means = np.bincount(groups[rows], labels[rows]) / np.maximum(np.bincount(groups[rows]), 1)
        target[rows] = labels[rows] - means[groups[rows]]
    repeats = (len(PENALTIES), 1)
    weights = solve_ridges(
        features, np.tile(targets, repeats), np.tile(used, repeats), PENALTIES.repeat(len(used))
    )
    predictions = (weights @ features.T).reshape(len(PENALTIES), len(used), -1)
    held_out = predictions[:, folds, np.arange(len(labels))][:, labelled]
    fits = [_calibrate(scores, labels[labelled]) for scores in held_out]
    best = int(np.argmin([loss for loss, _, _ in fits]))
    _, slope, bias = fits[best]
    return np.append(slope * weights[(best + 1) * len(used) - 1], bias).astype(np.float32)


def _calibrate(scores: np.ndarray, labels: np.ndarray) -> tuple[float, float, float]:
    """Platt scaling: the log loss, the slope and the bias. Without signal the slope all but vanishes."""
    from scipy.optimize import minimize

    scale = float(scores.std()) + 1e-12
    signs = 2 * labels - 1

    def loss(line: np.ndarray) -> float:
        return np.logaddexp(0, -signs * (line[0] * scores / scale + line[1])).sum() + line[0] ** 2 / 2

    # A negative slope is chance; the bound keeps the ridge's ranking, with scores at the base rate.
    found = minimize(loss, [1.0, 0.0], bounds=[(0.01, None), (None, None)])
    return found.fun, found.x[0] / scale, found.x[1]


def _dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", left, right)[:, None]
