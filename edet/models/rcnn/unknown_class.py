"""What the baselines that give "unknown" a logit of its own have in common. That logit is the last."""

from dataclasses import replace
from typing import ClassVar

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from edet.models.rcnn.heads import HeadConfig, RoiScores
from edet.models.rcnn.heads.softmax import SoftmaxHead
from edet.settings import Fraction


class UnknownClassConfig(HeadConfig):
    SAYS_UNKNOWN: ClassVar[bool] = True

    spare_logits: NonNegativeInt = 60  # OpenDet's code leaves COCO's other classes in the softmax, never as a target
    unknown_floor: Fraction = 0.05  # an RoI whose unknown probability exceeds this gives an unknown detection


class UnknownClassHead(SoftmaxHead):
    config: UnknownClassConfig

    def __init__(self, config: UnknownClassConfig, in_features: int, num_classes: int) -> None:
        super().__init__(config, in_features, num_classes, extra=config.spare_logits + 1)

    def score_logits(self, logits: Tensor) -> RoiScores:
        unknown = logits.softmax(-1)[..., -1]
        return replace(super().score_logits(logits), unknown=unknown, discovered=unknown > self.config.unknown_floor)


def runner_up_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """−ln q [...], where q is unknown's probability among logits [..., N] once that of the label [...] is deleted."""
    return -logits.scatter(-1, labels[..., None], -torch.inf).log_softmax(-1)[..., -1]
