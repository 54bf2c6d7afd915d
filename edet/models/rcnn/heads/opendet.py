"""OpenDet (Han et al. 2022): the least certain RoIs teach the unknown class, and a contrastive term makes room."""

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from edet.models.rcnn.contrastive import ContrastiveConfig, ContrastiveLearner
from edet.models.rcnn.heads import Head
from edet.models.rcnn.heads.softmax import cross_entropy
from edet.models.rcnn.rois import SampledRois
from edet.models.rcnn.unknown_class import UnknownClassConfig, UnknownClassHead, runner_up_loss
from edet.settings import Fraction


class OpenDetContrastiveConfig(ContrastiveConfig):
    weight: NonNegativeFloat = 0.1


class Config(UnknownClassConfig):
    unknown_weight: NonNegativeFloat = 1.0
    unknown_start: Fraction = 100 / 32_000  # of the run
    mined: PositiveInt = 3  # foreground RoIs, and as many of background, among the images of one pass
    alpha: NonNegativeFloat = 1.0
    contrastive: OpenDetContrastiveConfig = OpenDetContrastiveConfig()

    def build(self, in_features: int, num_classes: int) -> Head:
        return OpenDetHead(self, in_features, num_classes)


class OpenDetHead(UnknownClassHead):
    config: Config

    def __init__(self, config: Config, in_features: int, num_classes: int) -> None:
        super().__init__(config, in_features, num_classes)
        self.contrastive = ContrastiveLearner(config.contrastive, in_features, num_classes)

    def loss(self, features: Tensor, rois: SampledRois, progress: float) -> dict[str, Tensor]:
        logits = self.classifier(features)
        weight = self.config.unknown_weight * (progress > self.config.unknown_start)
        return {
            **cross_entropy(logits, rois),
            "unknown": weight * self.unknown_probability_loss(logits.flatten(0, 1), rois),
            "contrastive": self.contrastive.loss(features, rois, progress),
        }

    def unknown_probability_loss(self, logits: Tensor, rois: SampledRois) -> Tensor:
        """The mean of −p (1 − p)^α ln q over the RoIs with the lowest top logit. logits: [B × R, N]"""
        pools = torch.stack([rois.foreground, rois.filled & ~rois.foreground]).flatten(1)
        certainty = logits.detach()[:, :-1].amax(1).where(pools, torch.inf)
        lowest, index = certainty.topk(min(self.config.mined, len(logits)), largest=False)
        counted = lowest.isfinite() & lowest[0].isfinite()  # no more background than foreground
        logits, labels = logits[index], rois.labels.flatten()[index]
        p = logits.detach().softmax(-1).take_along_dim(labels[..., None], -1)[..., 0]
        losses = p * (1 - p) ** self.config.alpha * runner_up_loss(logits, labels)
        return (losses * counted).sum() / counted.sum().clamp(min=1)

    def finish_step(self) -> None:
        super().finish_step()
        self.contrastive.bank.admit()
