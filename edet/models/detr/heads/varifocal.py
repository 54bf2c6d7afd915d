"""RT-DETR's head: a sigmoid for each class that learns the box's IoU (the E-DETR paper's Eq. 4)."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from edet.models.detr.heads import ClassHead, ClassHeadConfig
from edet.models.detr.outputs import Assignment


class Config(ClassHeadConfig):
    kappa: NonNegativeFloat = 0.75
    gamma: NonNegativeFloat = 2.0

    def build(self, width: int, classes: tuple[str, ...], layers: int) -> ClassHead:
        return VarifocalHead(self, width, len(classes), layers)


class VarifocalHead(ClassHead):
    config: Config

    def loss(self, logits: Tensor, assignment: Assignment, progress: float) -> dict[str, Tensor]:
        target = assignment.present * assignment.iou
        negative_weight = self.config.kappa * logits.detach().sigmoid() ** self.config.gamma
        weight = torch.where(assignment.present, target, negative_weight)
        losses = F.binary_cross_entropy_with_logits(logits, target, weight, reduction="none")
        return {"class": self.config.weight * assignment.per_object(losses)}
