"""PROSER (Zhou et al. 2021), as OpenDet's authors put it on a detector: unknown learns to come second."""

from pydantic import NonNegativeFloat
from torch import Tensor

from edet.models.rcnn.heads import Head
from edet.models.rcnn.heads.softmax import cross_entropy
from edet.models.rcnn.rois import SampledRois
from edet.models.rcnn.unknown_class import UnknownClassConfig, UnknownClassHead, runner_up_loss


class Config(UnknownClassConfig):
    placeholder_weight: NonNegativeFloat = 0.1

    def build(self, in_features: int, num_classes: int) -> Head:
        return ProserHead(self, in_features, num_classes)


class ProserHead(UnknownClassHead):
    config: Config

    def loss(self, features: Tensor, rois: SampledRois, progress: float) -> dict[str, Tensor]:
        logits = self.classifier(features)
        placeholder = self.config.placeholder_weight * rois.mean(runner_up_loss(logits, rois.labels))
        return {**cross_entropy(logits, rois), "placeholder": placeholder}
