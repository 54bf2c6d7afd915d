"""BPC (Munir et al. 2023): the focal loss, and a term that wants right detections confident and wrong ones not.

N detections an image.
"""

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from edet.models.detr.heads import ClassHead, focal
from edet.models.detr.outputs import Assignment
from edet.ops.boxes import pairwise_iou, to_corners
from edet.settings import Fraction


class Config(focal.Config):
    bpc_weight: NonNegativeFloat = 5.0
    detections: PositiveInt = 100  # an image
    match_iou: Fraction = 0.5
    confident: Fraction = 0.5

    def build(self, width: int, classes: tuple[str, ...], layers: int) -> ClassHead:
        return BpcHead(self, width, len(classes), layers)


class BpcHead(focal.FocalHead):
    config: Config

    def loss(self, logits: Tensor, assignment: Assignment, progress: float) -> dict[str, Tensor]:
        bpc = self.config.bpc_weight * assignment.share * self.bpc_losses(logits, assignment).sum()
        return {**super().loss(logits, assignment, progress), "bpc": bpc}

    def bpc_losses(self, logits: Tensor, assignment: Assignment) -> Tensor:
        """[L]: the mean of ln(1 + (AN + IC) / (AC + IN)) over the classes that have objects in this pass, where the
        sums are over Accurate or Inaccurate detections that are Confident or Not."""
        pairs = logits.sigmoid().masked_fill(~assignment.counted[:, None], -1).flatten(2)
        s, best = pairs.topk(min(self.config.detections, pairs.shape[2]))
        labels, targets = best % self.num_classes, assignment.targets
        boxes = assignment.boxes.take_along_dim(best[..., None] // self.num_classes, 2)
        accurate, confident = self.hits(boxes, labels, assignment), s >= self.config.confident
        counts = s.where(accurate, 1 - s) * s.tanh().where(confident, 1 - s.tanh()) * (s >= 0)

        classes = torch.arange(self.num_classes, device=s.device)
        by_class = counts[..., None] * (labels[..., None] == classes)
        good, bad = (
            (by_class * kind[..., None]).sum((1, 2)) for kind in (accurate == confident, accurate != confident)
        )
        defined = ((targets.labels[..., None] == classes) & targets.mask[..., None]).any((0, 1)) & (good > 0)
        return ((bad / good.where(defined, 1)).log1p() * defined).sum(1) / defined.sum(1).clamp(min=1)

    @torch.no_grad()
    def hits(self, boxes: Tensor, labels: Tensor, assignment: Assignment) -> Tensor:
        """bool [L, B, N], by COCO's matching of boxes [L, B, N, 4] that come by falling score."""
        targets = assignment.targets
        iou = pairwise_iou(to_corners(boxes), to_corners(targets.boxes))
        iou *= (labels[..., None] == targets.labels[:, None]) & targets.mask[:, None] & (iou >= self.config.match_iou)
        free, hits = torch.ones_like(iou[:, :, 0]), []
        for of_rank in iou.unbind(2):
            overlap, taken = (of_rank * free).max(-1, keepdim=True)
            hits.append(overlap > 0)
            free.scatter_add_(-1, taken, -hits[-1].to(free))
        return torch.cat(hits, -1)
