"""COCO's matching of detections to objects, for a whole split at once."""

from typing import NamedTuple

import numpy as np

from edet.metrics.boxes import Objects, Results, iou, share_inside, touching_pairs


class Matches(NamedTuple):
    objects: np.ndarray  # [N] each detection's object, or −1
    overlap: np.ndarray  # [N] their IoU, or 0
    counted: np.ndarray  # bool [N]: false if that object is ignored


class Matcher:
    """By falling score within an image and class, each detection takes the free object that it overlaps most.

    An ignored object is taken only if no other will do, and a crowd any number of times. Boxes that do not touch
    never match.
    """

    def __init__(self, results: Results, objects: Objects) -> None:
        stride = max(results.labels.max(initial=0), objects.labels.max(initial=0)) + 2
        groups = results.images * stride + results.labels
        order = np.lexsort((-results.scores, groups))
        self.ranks = np.empty_like(order)  # [N] within the image and class
        self.ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])

        found, near = touching_pairs(groups, results.boxes, objects.images * stride + objects.labels, objects.boxes)
        boxes = results.boxes[found], objects.boxes[near]
        overlap = np.where(objects.crowd[near], share_inside(*boxes), iou(*boxes))
        order = np.lexsort((-near, -overlap, objects.ignored[near], found, self.ranks[found]))
        self._pairs, self._objects = (found[order], near[order], overlap[order]), objects

    def match(self, least_iou: float) -> Matches:
        found, near, overlap = (column[self._pairs[2] >= least_iou] for column in self._pairs)
        matched, matched_iou = np.full(len(self.ranks), -1), np.zeros(len(self.ranks))
        taken = np.zeros(len(self._objects.labels), dtype=bool)
        for pairs in np.split(np.arange(len(found)), np.flatnonzero(np.diff(self.ranks[found])) + 1):
            pairs = pairs[~taken[near[pairs]]]
            best = pairs[np.diff(found[pairs], prepend=-1) > 0]
            matched[found[best]], matched_iou[found[best]] = near[best], overlap[best]
            taken[near[best]] = ~self._objects.crowd[near[best]]
        return Matches(matched, matched_iou, ~np.append(self._objects.ignored, False)[matched])


def top_detections(results: Results, objects: Objects, least_iou: float) -> np.ndarray:
    """[M]: for each object, the best-scoring detection on it, of any class or none; or −1."""
    found, near = touching_pairs(results.images, results.boxes, objects.images, objects.boxes)
    on_it = iou(results.boxes[found], objects.boxes[near]) >= least_iou
    order = np.argsort(-results.scores[found[on_it]], kind="stable")
    reached, first = np.unique(near[on_it][order], return_index=True)
    best = np.full(len(objects.labels), -1)
    best[reached] = found[on_it][order][first]
    return best
