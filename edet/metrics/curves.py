"""The points of the report's charts."""

from typing import NamedTuple

import numpy as np

from edet.metrics.boxes import envelope
from edet.metrics.calibration import DECE_BINS, score_bins

_POINTS = 101


class Curve(NamedTuple):
    """Both in [0, 1], and empty where there is nothing to measure."""

    x: np.ndarray
    y: np.ndarray


def reliability(scores: np.ndarray, right: np.ndarray) -> tuple[Curve, np.ndarray]:
    """For each of D-ECE's bins that is not empty: mean score against precision, and the number of detections."""
    bins = score_bins(scores)
    counts, score_sums, hits = (np.bincount(bins, weights, DECE_BINS) for weights in (None, scores, right))
    filled = counts > 0
    return Curve(score_sums[filled] / counts[filled], hits[filled] / counts[filled]), counts[filled]


def precision_recall(scores: np.ndarray, right: np.ndarray, objects: int) -> Curve:
    """Recall against the best precision that reaches it."""
    hits = right[np.argsort(-scores, kind="stable")].cumsum()
    if not (objects and len(hits)):
        return Curve(np.zeros(0), np.zeros(0))
    recalls = np.arange(_POINTS) * hits[-1] / (_POINTS - 1)  # linspace would round some whole counts up
    return Curve(recalls / objects, envelope(hits / np.arange(1, len(hits) + 1))[np.searchsorted(hits, recalls)])


def by_least_score(scores: np.ndarray, right: np.ndarray, objects: int) -> tuple[Curve, Curve]:
    """Precision and recall, each against the least score that is kept."""
    least = np.linspace(0, 1, _POINTS)
    kept, hits = (len(values) - np.searchsorted(np.sort(values), least) for values in (scores, scores[right]))
    return Curve(least[kept > 0], hits[kept > 0] / kept[kept > 0]), Curve(least, hits / max(objects, 1))


def flag_trade_off(known: np.ndarray, unknown: np.ndarray) -> Curve:
    """The shares of known and of unknown objects whose u is above a threshold, as that falls."""
    if not (len(known) and len(unknown)):
        return Curve(np.zeros(0), np.zeros(0))
    thresholds = np.append(np.quantile(np.append(known, unknown), np.linspace(1, 0, 4 * _POINTS)), -1)
    return Curve(*(1 - np.searchsorted(np.sort(u), thresholds, "right") / len(u) for u in (known, unknown)))
