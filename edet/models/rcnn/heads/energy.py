"""Energy thresholding (Liu et al. 2020): EOD's Algorithm 1 on a plain softmax head, whose weights it can load.

u = K / (K + Σ exp z) rises with the energy −ln Σ exp z, so this shows what the evidential loss itself adds.
"""

from torch import Tensor

from edet.models.rcnn.heads import Head, RoiScores
from edet.models.rcnn.heads.softmax import SoftmaxHead
from edet.models.rcnn.thresholds import ThresholdConfig


class Config(ThresholdConfig):
    def build(self, in_features: int, num_classes: int) -> Head:
        return EnergyHead(self, in_features, num_classes)


class EnergyHead(SoftmaxHead):
    config: Config

    def score_logits(self, logits: Tensor) -> RoiScores:
        return self.config.flag_unknowns(super().score_logits(logits), logits.softmax(-1)[..., -1])
