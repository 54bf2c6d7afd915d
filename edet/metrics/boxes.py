"""A whole split's boxes as flat arrays, and the overlaps between two such sets."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Objects:
    images: np.ndarray  # [M] index of the image
    labels: np.ndarray  # [M]; -1 is unknown
    boxes: np.ndarray  # [M, 4]
    ignored: np.ndarray  # bool [M]


@dataclass(frozen=True)
class Results:
    images: np.ndarray  # [N] index of the image
    labels: np.ndarray  # [N]; -1 is unknown
    boxes: np.ndarray  # [N, 4]
    scores: np.ndarray  # [N]


def best_overlaps(
    groups: np.ndarray, boxes: np.ndarray, object_groups: np.ndarray, object_boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each of boxes [N, 4], the greatest IoU with an object of its group, and the first such object.

    Loops over places within a group, not over groups, so time and memory are linear in the split's size.
    """
    order = np.argsort(object_groups, kind="stable")
    first, end = (np.searchsorted(object_groups[order], groups, side) for side in ("left", "right"))
    best_iou, best_object = np.zeros(len(groups)), np.full(len(groups), -1)
    active, place = np.flatnonzero(first < end), 0
    while len(active):
        candidates = order[first[active] + place]
        iou = _iou(boxes[active], object_boxes[candidates])
        better = iou > best_iou[active]
        best_iou[active[better]], best_object[active[better]] = iou[better], candidates[better]
        place += 1
        active = active[first[active] + place < end[active]]
    return best_iou, best_object


def _iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Row by row. On exclusive boxes this equals the VOC devkit's IoU, with its +1, on inclusive ones."""
    overlap = (np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])).clip(min=0).prod(1)
    union = (a[:, 2:] - a[:, :2]).prod(1) + (b[:, 2:] - b[:, :2]).prod(1) - overlap
    return overlap / union.clip(min=1e-12)
