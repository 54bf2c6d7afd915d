"""Deformable DETR's head: a sigmoid for each class, and the focal loss (the E-DETR paper's Eq. 3)."""

from pydantic import NonNegativeFloat
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from edet.models.detr.heads import ClassHead, ClassHeadConfig
from edet.models.detr.outputs import Assignment
from edet.settings import Fraction


class Config(ClassHeadConfig):
    weight: NonNegativeFloat = 2.0
    kappa: Fraction = 0.25
    gamma: NonNegativeFloat = 2.0

    def build(self, width: int, classes: tuple[str, ...], layers: int) -> ClassHead:
        return FocalHead(self, width, len(classes), layers)


class FocalHead(ClassHead):
    config: Config

    def loss(self, logits: Tensor, assignment: Assignment, progress: float) -> dict[str, Tensor]:
        losses = self.focal_losses(logits, assignment.present.to(logits))
        return {"class": self.config.weight * assignment.per_object(losses)}

    def focal_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return sigmoid_focal_loss(logits, targets, self.config.kappa, self.config.gamma)
