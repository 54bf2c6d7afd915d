"""A whole split's boxes as flat arrays, and the overlaps between two such sets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Metrics = dict[str, float | int | None]

_PAIRS_AT_ONCE = 2**16


@dataclass(frozen=True)
class Objects:
    images: np.ndarray  # [M] index of the image
    labels: np.ndarray  # [M]; -1 is unknown
    boxes: np.ndarray  # [M, 4]
    ignored: np.ndarray  # bool [M]: difficult, or a crowd
    crowd: np.ndarray  # bool [M]
    areas: np.ndarray  # [M], of the mask where the labels give one

    def __getitem__(self, rows: np.ndarray) -> Objects:
        return Objects(*(column[rows] for column in vars(self).values()))


@dataclass(frozen=True)
class Results:
    images: np.ndarray  # [N] index of the image
    labels: np.ndarray  # [N]; -1 is unknown
    boxes: np.ndarray  # [N, 4]
    scores: np.ndarray  # [N]
    reach: np.ndarray | None = None  # [N, 4]: each edge's interval is the edge ± this

    def __getitem__(self, rows: np.ndarray) -> Results:
        reach = None if self.reach is None else self.reach[rows]
        return Results(self.images[rows], self.labels[rows], self.boxes[rows], self.scores[rows], reach)


def touching_pairs(
    groups: np.ndarray, boxes: np.ndarray, object_groups: np.ndarray, object_boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Indices of every box and object that share a group and some area, ordered by both.

    Worked through in parts: on crowded images, all the pairs within groups would fill the memory.
    """
    order, first, end = _members(groups, object_groups)
    found, near = [], []
    for part in np.split(np.arange(len(groups)), np.flatnonzero(np.diff((end - first).cumsum() // _PAIRS_AT_ONCE)) + 1):
        counts = end[part] - first[part]
        rows = np.repeat(part, counts)
        objects = order[np.arange(len(rows)) + np.repeat(first[part] - counts.cumsum() + counts, counts)]
        touching = _intersection(boxes[rows], object_boxes[objects]) > 0
        found.append(rows[touching])
        near.append(objects[touching])
    return np.concatenate(found), np.concatenate(near)


def _members(groups: np.ndarray, object_groups: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The objects' order by group [M], and where each of groups [N] starts and ends in it."""
    order = np.argsort(object_groups, kind="stable")
    return order, np.searchsorted(object_groups[order], groups), np.searchsorted(object_groups[order], groups, "right")


def best_overlaps(
    groups: np.ndarray, boxes: np.ndarray, object_groups: np.ndarray, object_boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each of boxes [N, 4], the greatest IoU with an object of its group, and the first such object.

    Loops over places within a group, not over groups, so time and memory are linear in the split's size.
    """
    order, first, end = _members(groups, object_groups)
    best_iou, best_object = np.zeros(len(groups)), np.full(len(groups), -1)
    active, place = np.flatnonzero(first < end), 0
    while len(active):
        candidates = order[first[active] + place]
        overlap = iou(boxes[active], object_boxes[candidates])
        better = overlap > best_iou[active]
        best_iou[active[better]], best_object[active[better]] = overlap[better], candidates[better]
        place += 1
        active = active[first[active] + place < end[active]]
    return best_iou, best_object


def area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    """As COCO writes them."""
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def envelope(precision: np.ndarray) -> np.ndarray:
    """Each value of a curve [N] raised to the greatest from there onward."""
    return np.maximum.accumulate(precision[::-1])[::-1]


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Row by row. On exclusive boxes this equals the VOC devkit's IoU, with its +1, on inclusive ones."""
    overlap = _intersection(a, b)
    return overlap / (area(a) + area(b) - overlap).clip(min=1e-12)


def share_inside(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Row by row, the share of `a` that lies in `b`."""
    return _intersection(a, b) / area(a).clip(min=1e-12)


def _intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    sides = (np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])).clip(min=0)
    return sides[:, 0] * sides[:, 1]


def mean_of_defined(values: Sequence[float | None]) -> float | None:
    """Classes with no objects are left out."""
    defined = [value for value in values if value is not None]
    return sum(defined) / len(defined) if defined else None
