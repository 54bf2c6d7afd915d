"""Fitting a calibration to a model's raw detections on held-out images."""

import math

import numpy as np
import torch

from edet.calibration import score_maps
from edet.calibration.fitted import Calibration, CalibrationConfig
from edet.errors import EdetError
from edet.labels import UNKNOWN
from edet.metrics.boxes import Objects, Results, best_overlaps
from edet.metrics.calibration import LEAST_SCORE, MATCH_IOU
from edet.metrics.matching import Matcher, top_detections
from edet.structures import Detections, as_results

FEWEST_OBJECTS = 30  # with these, a 90% interval's true coverage is known to about ± 10 points


def fit(detections: list[Detections], objects: Objects, labelled: np.ndarray, config: CalibrationConfig) -> Calibration:
    """`detections` come from the model without its own thresholds. `labelled`, bool [classes], says which of its
    classes the images are labelled for. Each part is fitted on what the parts before it leave."""
    thresholds = _thresholds(*_apart_from_unknown_objects(detections, objects), config.flag_rate or 0)
    objects = objects[objects.labels != UNKNOWN]  # from here on, a known class on one of those is just false
    intervals = "size" if detections[0].box_spread is None else config.intervals
    calibration = Calibration(flag_rate=config.flag_rate or 0, intervals=intervals).model_copy(update=thresholds)

    def judged() -> tuple[Results, list[Detections], np.ndarray, np.ndarray]:
        """The known detections so far, each one's object or −1, and whether that counts."""
        so_far = [
            found[torch.from_numpy(np.append(labelled, False))[found.labels]] for found in map(calibration, detections)
        ]
        results = as_results(so_far)
        matched, _, counted = Matcher(results, objects).match(MATCH_IOU)
        return results, so_far, matched, counted

    results, _, matched, counted = judged()
    _require(int(np.sum(matched[counted] >= 0)), FEWEST_OBJECTS, "known objects are detected")
    if config.scores != "raw":
        score_map = getattr(score_maps, config.scores)(results.scores[counted], matched[counted] >= 0)
        calibration = calibration.model_copy(update={"score_map": score_map})

    results, so_far, matched, counted = judged()
    hit = (matched >= 0) & counted & (results.scores >= LEAST_SCORE)
    _require(int(hit.sum()), FEWEST_OBJECTS, f"known objects are detected with a score from {LEAST_SCORE}")
    units = torch.cat([calibration.box_units(found) for found in so_far]).numpy()
    errors = (np.abs(results.boxes[hit] - objects.boxes[matched[hit]]) / units[hit]).max(1)
    return calibration.model_copy(update={"box_errors": tuple(np.sort(errors).tolist())})


def _require(found: int, needed: int, what: str) -> None:
    if found < needed:
        raise EdetError(
            f"Too little data to calibrate: {found} {what}, and it takes {needed}. Add images, or train for longer."
        )


def _apart_from_unknown_objects(detections: list[Detections], objects: Objects) -> tuple[list[Detections], Objects]:
    """Without those objects, and without the detections that overlap one more than any known object."""
    results = as_results(detections)
    _, nearest = best_overlaps(results.images, results.boxes, objects.images, objects.boxes)
    clear = torch.from_numpy(np.append(objects.labels != UNKNOWN, True)[nearest]).split(list(map(len, detections)))
    return [found[rows] for found, rows in zip(detections, clear, strict=True)], objects[objects.labels != UNKNOWN]


def _thresholds(detections: list[Detections], objects: Objects, rate: float) -> dict[str, float]:
    """The model's own unknown detections are all false here, and may number `rate` for each known object. Then u is
    cut where `rate` of the objects have an unknown as their best detection."""
    if not rate:
        return {"unknown_floor": 1.0}
    objects, results = objects[~objects.ignored], as_results(detections)
    floor = _exceeded_by(results.scores[results.labels == UNKNOWN], int(rate * len(objects.labels)))
    # Some lie on known objects, and so are flags. They get at most half of those, or u would have nothing to decide.
    best = top_detections(results, objects, MATCH_IOU)
    on_objects = results[best[best >= 0]]
    as_known = np.sum(top_detections(results[results.labels != UNKNOWN], objects, MATCH_IOU) >= 0)
    floor = max(floor, _exceeded_by(on_objects.scores[on_objects.labels == UNKNOWN], int(rate * as_known / 2)))
    kept = (results.labels != UNKNOWN) | (results.scores > floor)
    uncertainty = torch.cat([found.uncertainty for found in detections]).double().numpy()
    uncertainty = np.where(results.labels == UNKNOWN, 1, uncertainty)[kept]
    best = top_detections(results[kept], objects, MATCH_IOU)
    of_objects = uncertainty[best[best >= 0]]
    needed = max(FEWEST_OBJECTS, math.ceil(1 / rate) - 1)
    _require(len(of_objects), needed, f"known objects are detected, to flag {rate:g} of")
    # The conformal rank: a new object's u is then above the threshold with probability at most `rate`.
    allowed = int(rate * (len(of_objects) + 1) + 1e-9) - 1
    return {"unknown_floor": floor, "uncertainty_threshold": _exceeded_by(of_objects, allowed)}


def _exceeded_by(values: np.ndarray, count: int) -> float:
    """The least number from 0 that at most `count` of the values exceed."""
    return float(np.sort(values)[-1 - count]) if count < len(values) else 0.0
