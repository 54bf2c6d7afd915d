"""The closed-set baseline: cross-entropy on a cosine or linear classifier. It never says unknown."""

import torch
import torch.nn.functional as F
from torch import Tensor

from edet.evidential import CosineLinear, Dirichlet, Float32Linear
from edet.models.rcnn.heads import Head, HeadConfig, RoiScores
from edet.models.rcnn.rois import SampledRois


class Config(HeadConfig):
    def build(self, in_features: int, num_classes: int) -> Head:
        return SoftmaxHead(self, in_features, num_classes)


class SoftmaxHead(Head):
    """Its logits are the C known classes, background, and then any `extra` ones that a subclass asks for."""

    def __init__(self, config: HeadConfig, in_features: int, num_classes: int, extra: int = 0) -> None:
        super().__init__()
        self.config, self.num_classes = config, num_classes
        outputs = num_classes + 1 + extra
        self.classifier = (
            Float32Linear(in_features, outputs)
            if config.cosine_scale is None
            else CosineLinear(in_features, outputs, config.cosine_scale)
        )

    def loss(self, features: Tensor, rois: SampledRois, progress: float) -> dict[str, Tensor]:
        return cross_entropy(self.classifier(features), rois)

    def score(self, features: Tensor) -> RoiScores:
        return self.score_logits(self.classifier(features))

    def score_logits(self, logits: Tensor) -> RoiScores:
        """logits: [B, R, K + extra]"""
        probabilities = logits.softmax(-1)
        return RoiScores.closed_set(
            known=probabilities[..., : self.num_classes],
            # K / (K + Σ exp z) is monotone in the energy score: the control for EOD's u.
            uncertainty=Dirichlet(logits[..., : self.num_classes + 1]).uncertainty,
            aleatoric=torch.special.entr(probabilities).sum(-1),
            epistemic=torch.zeros_like(logits[..., 0]),  # a softmax is a point estimate
        )


def cross_entropy(logits: Tensor, rois: SampledRois) -> dict[str, Tensor]:
    return {"cross_entropy": rois.mean(F.cross_entropy(logits.mT, rois.labels, reduction="none"))}
