"""Whether scores and box intervals mean what they say: D-ECE, LaECE, LaACE, LRP and box coverage.

D-ECE is Küppers et al.'s (2020), on confidence alone. LaECE, LaACE and their use of LRP are Kuzucu et al.'s (2024).
"""

import numpy as np

from edet.labels import UNKNOWN
from edet.metrics.boxes import Metrics, Objects, Results, mean_of_defined
from edet.metrics.matching import Matcher, top_detections

LEAST_SCORE, MATCH_IOU = 0.3, 0.5
DECE_BINS, LAECE_BINS = 10, 25


def calibration_metrics(results: Results, objects: Objects, thresholds: dict[int, float] | None = None) -> Metrics:
    """Percentages, or None with nothing to judge. Every detection and object is of a known class.

    `thresholds` holds each label's least score for LaECE, LaACE and LRP; a label without one has `LEAST_SCORE`.
    """
    confident = results[results.scores >= LEAST_SCORE]
    matched, _, counted = Matcher(confident, objects).match(MATCH_IOU)
    hit = (matched >= 0) & counted

    coverage = width = None
    if confident.reach is not None and hit.any():
        errors = np.abs(confident.boxes[hit] - objects.boxes[matched[hit]])
        coverage = 100 * float((errors <= confident.reach[hit]).all(1).mean())
        sides = objects.boxes[matched[hit], 2:] - objects.boxes[matched[hit], :2]
        width = 100 * float((2 * confident.reach[hit] / np.tile(sides, 2)).mean())

    least = np.array([(thresholds or {}).get(label, LEAST_SCORE) for label in range(results.labels.max(initial=0) + 1)])
    binned, absolute, lrp = [], [], []
    for scores, overlap, total in _by_class(results[results.scores >= least[results.labels]], objects).values():
        lrp.append(100 * float(_lrp_curve(overlap, total)[-1]))
        if len(scores):
            bins = np.searchsorted(np.linspace(0, 1, LAECE_BINS + 1)[1:-1], scores, "left")
            binned.append(_binned_gap(bins, scores, overlap))
            absolute.append(100 * float(np.abs(scores - overlap).mean()))
    # Scores that are no probabilities still rank, so AP stands; their calibration means nothing.
    probabilities = ((results.scores >= 0) & (results.scores <= 1)).all()
    return {
        "D-ECE": detection_ece(confident.scores[counted], hit[counted]) if probabilities else None,
        "LaECE": mean_of_defined(binned) if probabilities else None,
        "LaACE": mean_of_defined(absolute) if probabilities else None,
        "LRP": mean_of_defined(lrp),
        "box_coverage": coverage,
        "box_width": width,
    }


def known_flagged(results: Results, objects: Objects) -> float | None:
    """Of the known objects with any detection on them, the percentage whose best one is unknown."""
    best = top_detections(results, objects[(objects.labels != UNKNOWN) & ~objects.ignored], MATCH_IOU)
    return 100 * float(np.mean(results.labels[best[best >= 0]] == UNKNOWN)) if (best >= 0).any() else None


def detection_ece(scores: np.ndarray, correct: np.ndarray) -> float | None:
    """Σ (n_b / n) |precision − mean score| over equal, left-closed bins, as a percentage."""
    return _binned_gap(score_bins(scores), scores, correct) if len(scores) else None


def score_bins(scores: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.linspace(0, 1, DECE_BINS + 1)[1:-1], scores, "right")


def lrp_thresholds(results: Results, objects: Objects) -> dict[int, float]:
    """For each label with a right detection, the least score that minimises its LRP error."""
    thresholds = {}
    for label, (scores, overlap, total) in _by_class(results, objects).items():
        if overlap.any():
            can_cut = np.append(scores[1:] < scores[:-1], True)  # a threshold cannot part equal scores
            thresholds[label] = float(scores[np.where(can_cut, _lrp_curve(overlap, total)[1:], np.inf).argmin()])
    return thresholds


def _binned_gap(bins: np.ndarray, scores: np.ndarray, targets: np.ndarray) -> float:
    return 100 * float(np.abs(np.bincount(bins, scores - targets)).sum()) / len(scores)


def _by_class(results: Results, objects: Objects) -> dict[int, tuple[np.ndarray, np.ndarray, int]]:
    """For each label with objects: its falling scores, each one's IoU with its match or 0, and the objects' number."""
    results = results[np.argsort(-results.scores, kind="stable")]
    _, overlap, counted = Matcher(results, objects).match(least_iou=0)
    labels, totals = np.unique(objects.labels[~objects.ignored], return_counts=True)
    rows = [counted & (results.labels == label) for label in labels]
    return {
        int(label): (results.scores[own], overlap[own], int(total))
        for label, own, total in zip(labels, rows, totals, strict=True)
    }


def _lrp_curve(overlap: np.ndarray, objects: int) -> np.ndarray:
    """[N + 1]: (Σ (1 − IoU) + FP + FN) / (TP + FP + FN) of the first 0 to N detections, which is 1 − Σ IoU / that."""
    return np.append(1, 1 - overlap.cumsum() / (objects + (overlap == 0).cumsum()))
