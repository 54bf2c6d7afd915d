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
    def __init__(self, config: Config, in_features: int, num_classes: int) -> None:
        super().__init__()
        self.classifier = (
            Float32Linear(in_features, num_classes + 1)
            if config.cosine_scale is None
            else CosineLinear(in_features, num_classes + 1, config.cosine_scale)
        )

    def loss(self, features: Tensor, rois: SampledRois, progress: float) -> dict[str, Tensor]:
        losses = F.cross_entropy(self.classifier(features).mT, rois.labels, reduction="none")
        return {"cross_entropy": rois.mean(losses)}

    def score(self, features: Tensor) -> RoiScores:
        logits = self.classifier(features)
        probabilities = logits.softmax(-1)
        zero = torch.zeros_like(logits[..., 0])
        return RoiScores(
            known=probabilities[..., :-1],
            unknown=zero,
            rejected=zero.bool(),
            discovered=zero.bool(),
            # K / (K + Σ exp z) is monotone in the energy score: the control for EOD's u.
            uncertainty=Dirichlet(logits).uncertainty,
            aleatoric=torch.special.entr(probabilities).sum(-1),
            epistemic=zero,  # a softmax is a point estimate
        )
