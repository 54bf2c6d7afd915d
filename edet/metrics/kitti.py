"""KITTI's official 2D average precision, over 40 and over 11 recall points, as its devkit computes it.

The devkit matches afresh at each of up to 41 score thresholds. Here all frames and thresholds advance together,
and the only loop is over an object's place within its frame.
"""

from dataclasses import dataclass

import numpy as np

from edet.metrics.boxes import Metrics, Results, envelope, iou, mean_of_defined, share_inside, touching_pairs

CLASSES = ("Car", "Pedestrian", "Cyclist")
TYPES = (*CLASSES, "Van", "Person_sitting", "Truck", "Tram", "Misc", "DontCare")
# The height that an object must exceed, and the most occlusion and truncation that it may have.
DIFFICULTIES = {"easy": (40, 0, 0.15), "moderate": (25, 1, 0.30), "hard": (25, 2, 0.50)}
RECALL_STEPS = 40

_LEAST_IOU = {"Car": 0.7, "Pedestrian": 0.5, "Cyclist": 0.5}
_NEIGHBOURS = {"Car": "Van", "Pedestrian": "Person_sitting"}  # neither a hit nor a miss


@dataclass(frozen=True)
class KittiObjects:
    """Every line of the label files, frame by frame and in each file's order."""

    images: np.ndarray  # [M]
    types: np.ndarray  # [M] into TYPES
    truncation: np.ndarray  # [M]
    occlusion: np.ndarray  # [M]
    boxes: np.ndarray  # [M, 4]

    def valid(self, name: str, difficulty: str) -> np.ndarray:
        """bool [M]: the objects that have to be found."""
        height, occlusion, truncation = DIFFICULTIES[difficulty]
        within = (self.occlusion <= occlusion) & (self.truncation <= truncation)
        return (self.types == TYPES.index(name)) & within & (self.boxes[:, 3] - self.boxes[:, 1] > height)


def kitti_metrics(results: Results, objects: KittiObjects) -> Metrics:
    """`Car/easy` and so on (R40), `R11/Car/easy` and so on, and `moderate`, the classes' mean R40 at that level.

    Result labels index `TYPES`. A class with no valid objects at a difficulty has None there.
    """
    found, near = touching_pairs(results.images, results.boxes, objects.images, objects.boxes)
    overlap = iou(results.boxes[found], objects.boxes[near])
    regions = objects.types[near] == TYPES.index("DontCare")
    covered = np.zeros(len(results.scores))
    np.maximum.at(covered, found[regions], share_inside(results.boxes[found[regions]], objects.boxes[near[regions]]))

    r40: Metrics = {}
    r11: Metrics = {}
    for label, name in enumerate(CLASSES):
        relevant = np.isin(objects.types, [label, TYPES.index(_NEIGHBOURS.get(name, name))])
        for difficulty, (height, _, _) in DIFFICULTIES.items():
            key, valid = f"{name}/{difficulty}", objects.valid(name, difficulty)
            r40[key] = r11[f"R11/{key}"] = None
            if valid.any():
                short = results.boxes[:, 3] - results.boxes[:, 1] < height  # whatever its class
                normal = (results.labels == label) & ~short
                kept = relevant[near] & (normal | short)[found] & (overlap > _LEAST_IOU[name])
                pairs = _Pairs(found[kept], near[kept], overlap[kept], objects.images[near[kept]])
                precision = _precisions(pairs, results.scores, normal, valid, excused=covered > _LEAST_IOU[name])
                r40[key], r11[f"R11/{key}"] = 100 * float(precision[1:].mean()), 100 * float(precision[::4].mean())
    return {**r40, "moderate": mean_of_defined([r40[f"{name}/moderate"] for name in CLASSES]), **r11}


@dataclass(frozen=True)
class _Pairs:
    """The detections and objects that overlap enough to match."""

    found: np.ndarray
    objects: np.ndarray
    overlap: np.ndarray
    images: np.ndarray

    def choose(self, preference: np.ndarray, free: np.ndarray) -> np.ndarray:
        """Each object, in its file's order, takes the free detection that it prefers, or the first among equals.

        `free` is bool [N, T] for T separate contests, and is updated. Returns bool [pairs, T].
        """
        objects, first_pair, object_of_pair = np.unique(self.objects, return_index=True, return_inverse=True)
        images = self.images[first_pair]
        turn = (np.arange(len(objects)) - np.searchsorted(images, images))[object_of_pair]
        order = np.lexsort((self.found, -preference, self.objects))
        chosen = np.zeros((len(order), free.shape[1]), dtype=bool)
        for now in range(turn.max(initial=-1) + 1):
            pairs = order[turn[order] == now]
            available = free[self.found[pairs]]
            earlier = available.cumsum(0) - available
            chosen[pairs] = available & (earlier == earlier[np.searchsorted(self.objects[pairs], self.objects[pairs])])
            free[self.found[pairs]] &= ~chosen[pairs]  # in one turn, a frame has one object and no pair repeats
        return chosen


def _precisions(
    pairs: _Pairs, scores: np.ndarray, normal: np.ndarray, valid: np.ndarray, excused: np.ndarray
) -> np.ndarray:
    """[41], made non-increasing."""
    counts = valid[pairs.objects] & normal[pairs.found]
    by_score = pairs.choose(scores[pairs.found], np.ones((len(scores), 1), dtype=bool))[:, 0]
    thresholds = _thresholds(scores[pairs.found[by_score & counts]], int(valid.sum()))

    free = scores[:, None] >= thresholds
    hits = pairs.choose(np.where(normal[pairs.found], pairs.overlap, -1), free)[counts].sum(0)
    false = free[normal & ~excused].sum(0)
    precision = np.zeros(RECALL_STEPS + 1)
    precision[: len(thresholds)] = hits / (hits + false).clip(min=1)
    return envelope(precision)


def _thresholds(hit_scores: np.ndarray, objects: int) -> np.ndarray:
    """The scores at which recall comes nearest to each step. The running sum's rounding is part of the protocol."""
    thresholds, recall = [], 0.0
    for rank, score in enumerate(np.sort(hit_scores)[::-1].tolist(), 1):
        if rank == len(hit_scores) or (rank + 1) / objects - recall >= recall - rank / objects:
            thresholds.append(score)
            recall += 1 / RECALL_STEPS
    return np.array(thresholds)
