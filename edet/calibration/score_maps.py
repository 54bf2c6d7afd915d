"""Rising maps from a raw score to the share of such detections that are right, as points to join by lines.

Both rise strictly, so they keep the detections' order, and with it AP.
"""

import numpy as np
from scipy.optimize import isotonic_regression, minimize
from scipy.special import expit, log_expit, logit

Points = tuple[tuple[float, float], ...]

_RAW_SHARE = 1e-3  # of the raw score is mixed in, so that no stretch is flat
_PLATT_POINTS = np.concatenate([[0], expit(np.linspace(-12, 12, 97)), [1]])
_EDGE = 1e-6


def isotonic(scores: np.ndarray, right: np.ndarray) -> Points:
    """Isotonic regression on scores and bool `right` [N], with each of its steps drawn through its mean score."""
    values, group, counts = np.unique(scores.clip(_EDGE, 1 - _EDGE), return_inverse=True, return_counts=True)
    steps = isotonic_regression(np.bincount(group, _softened(right)) / counts, weights=counts)
    firsts = steps.blocks[:-1]
    centres, rates = np.add.reduceat(values * counts, firsts) / steps.weights, steps.x[firsts]
    return _points(np.array([0, *centres, 1]), np.array([0, *rates, rates[-1]]))


def platt(scores: np.ndarray, right: np.ndarray) -> Points:
    """Logistic regression on the scores' logits."""
    inputs, targets = logit(scores.clip(_EDGE, 1 - _EDGE)), _softened(right)

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        z = line[0] * inputs + line[1]
        residual = expit(z) - targets
        return -(targets * log_expit(z) + (1 - targets) * log_expit(-z)).sum(), residual @ np.vander(inputs, 2)

    slope, offset = minimize(loss, [1, 0], jac=True, bounds=[(_EDGE, None), (None, None)]).x
    return _points(_PLATT_POINTS, expit(slope * logit(_PLATT_POINTS.clip(_EDGE, 1 - _EDGE)) + offset))


def _softened(right: np.ndarray) -> np.ndarray:
    """Platt's targets: a finite sample never proves a probability of 0 or 1."""
    hits, misses = right.sum(), (~right).sum()
    return np.where(right, (hits + 1) / (hits + 2), 1 / (misses + 2))


def _points(raw: np.ndarray, mapped: np.ndarray) -> Points:
    mixed = np.maximum.accumulate((1 - _RAW_SHARE) * mapped + _RAW_SHARE * raw)
    return tuple(zip(raw.tolist(), mixed.tolist(), strict=True))
