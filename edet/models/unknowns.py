"""Unknown flags for any detector's finished detections."""

from dataclasses import replace

from torch import Tensor

from edet.labels import UNKNOWN
from edet.ops.boxes import pairwise_iou
from edet.structures import Detections

_SAME_OBJECT_IOU = 0.5


def flag_uncertain(found: Detections, reported: Tensor, threshold: float) -> tuple[Detections, Tensor]:
    """A detection with u above the threshold becomes unknown, and keeps its score. Each unknown then hides the
    worse detections of the same object, so that a flagged object does not come back under its second-best class.

    `found` is by falling score, and `reported`, bool [..., N], says which of them count.
    """
    found = replace(found, labels=found.labels.masked_fill(found.uncertainty > threshold, UNKNOWN))
    from_unknowns = pairwise_iou(found.boxes, found.boxes).triu(1) * (found.unknown & reported)[..., None]
    return found, reported & ~(from_unknowns > _SAME_OBJECT_IOU).any(-2)
