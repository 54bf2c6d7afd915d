"""DETR's head: cross-entropy over the classes and "no object"."""

import torch
from pydantic import PositiveFloat
from torch import Tensor

from edet.models.detr.heads import ClassHead, ClassHeadConfig
from edet.models.detr.outputs import Assignment


class Config(ClassHeadConfig):
    no_object_weight: PositiveFloat = 0.1

    def build(self, width: int, classes: tuple[str, ...], layers: int) -> ClassHead:
        return SoftmaxHead(self, width, len(classes), layers)


class SoftmaxHead(ClassHead):
    config: Config

    def loss(self, logits: Tensor, assignment: Assignment, progress: float) -> dict[str, Tensor]:
        rare = self.config.no_object_weight
        weights = torch.cat([assignment.present, rare * ~assignment.present.any(-1, keepdim=True)], -1)
        losses = -(weights * logits.log_softmax(-1)).sum(-1) * assignment.counted
        total_weight = assignment.objects + rare * max(0, assignment.queries - assignment.objects)
        return {"class": self.config.weight * losses.sum() / max(total_weight, rare)}

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)[..., :-1]

    def to_evidence(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return rows[:-1], rows[-1:].expand_as(rows[:-1])

    def from_evidence(self, in_favour: Tensor, against: Tensor) -> Tensor:
        no_object = against.mean(0, keepdim=True)
        return torch.cat([in_favour - against + no_object, no_object])
