"""From scored RoIs to detections: the usual closed-set steps, then EOD's Algorithm 1."""

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from edet.labels import UNKNOWN
from edet.models.rcnn.heads import RoiScores
from edet.ops.boxes import best_after_nms, pairwise_iou, take
from edet.settings import Fraction, Settings
from edet.structures import BoxSpread, Detections

_AGREEING_IOU = 0.7
_HALF_SUPPORT = 4  # agreeing boxes, with which an unknown keeps half its score


class PostprocessConfig(Settings):
    score_floor: Fraction = 0.05
    objectness_power: NonNegativeFloat = 0.0  # scores are multiplied by the RPN's objectness to this power
    weigh_neighbours: bool = False  # in the scores of unknowns
    nms_iou: Fraction = 0.5
    max_known: PositiveInt = 100
    max_unknown: PositiveInt = 100  # counted apart, so that unknowns never push out known detections


def select_detections(
    boxes: Tensor,
    usable: Tensor,
    scores: RoiScores,
    config: PostprocessConfig,
    classes: tuple[str, ...],
    spread: BoxSpread | None = None,
) -> tuple[Detections, Tensor]:
    """boxes [B, R, 4]; usable bool [B, R]. Returns what `Detector.detect` does."""
    count, device = boxes.shape[1], boxes.device
    pair_ids = torch.arange(count * len(classes), device=device)
    pair_rois, pair_labels = pair_ids // len(classes), pair_ids % len(classes)
    pair_scores = scores.known.flatten(1)
    candidate = (pair_scores > config.score_floor) & usable[:, pair_rois]
    pairs, kept = best_after_nms(
        boxes[:, pair_rois], pair_scores, candidate, pair_labels, config.nms_iou, config.max_known
    )
    known_rois = pair_rois[pairs]

    # Lines 1–7: a kept detection that the head rejects becomes unknown. Lines 8–14: so does a discovered RoI.
    rejected = kept & take(scores.rejected, known_rois)
    relabelled = torch.zeros_like(usable, dtype=torch.long).scatter_add(1, known_rois, rejected.long()) > 0
    unknown = relabelled | (scores.discovered & usable)
    # Line 15: NMS within the unknown class.
    one_group = pair_labels.new_zeros(count)
    rank = scores.unknown * _neighbours_verdict(boxes, usable, scores) if config.weigh_neighbours else scores.unknown
    unknown_rois, found = best_after_nms(boxes, rank, unknown, one_group, config.nms_iou, config.max_unknown)
    # Lifted above the floor, which every reported detection clears; their order stays.
    unknown_scores = config.score_floor + (1 - config.score_floor) * take(rank, unknown_rois)

    final_scores = torch.cat([take(pair_scores, pairs), unknown_scores], 1)
    order = final_scores.argsort(dim=1, descending=True, stable=True)
    rois = take(torch.cat([known_rois, unknown_rois], 1), order)
    labels = torch.cat([pair_labels[pairs], torch.full_like(unknown_rois, UNKNOWN)], 1)
    detections = Detections(
        boxes=take(boxes, rois),
        scores=take(final_scores, order),
        labels=take(labels, order),
        uncertainty=take(scores.uncertainty, rois),
        aleatoric=take(scores.aleatoric, rois),
        epistemic=take(scores.epistemic, rois),
        classes=classes,
        box_spread=spread and spread.take(rois),
    )
    return detections, take(torch.cat([kept & ~rejected, found], 1), order)


def _neighbours_verdict(boxes: Tensor, usable: Tensor, scores: RoiScores) -> Tensor:
    """[B, R] in [0, 1]: high where many proposals settle on one box, and no confident known box explains it."""
    iou = pairwise_iou(boxes, boxes).where(usable[:, None], 0)  # not a product, which would spread a NaN
    support = (iou > _AGREEING_IOU).sum(-1)
    explained = (iou * scores.known.amax(-1).where(usable & ~scores.rejected, 0)[:, None]).amax(-1)
    return support / (support + _HALF_SUPPORT) * (1 - explained)
