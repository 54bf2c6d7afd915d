"""Dropout Sampling (Miller et al. 2018), as OpenDet ran it: at test time only, on a softmax head's weights."""

import math
from dataclasses import replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from edet.evidential import CosineLinear
from edet.models.rcnn.heads import Head, HeadConfig, RoiScores
from edet.models.rcnn.heads.softmax import SoftmaxHead
from edet.settings import Fraction

_RIVALS = 81  # logits beside the unknown one in their code


class Config(HeadConfig):
    SAYS_UNKNOWN: ClassVar[bool] = True

    rate: float = Field(default=0.5, ge=0, lt=1)
    passes: PositiveInt = 30
    entropy_threshold: NonNegativeFloat = 0.25 * math.log(_RIVALS)  # in nats
    unknown_floor: Fraction = 0.05

    def build(self, in_features: int, num_classes: int) -> Head:
        return DropoutHead(self, in_features, num_classes)


class DropoutHead(SoftmaxHead):
    config: Config
    masks: Tensor  # [passes, D]

    def __init__(self, config: Config, in_features: int, num_classes: int) -> None:
        super().__init__(config, in_features, num_classes)
        # Drawn once, so that an image's detections depend on nothing else.
        draws = torch.rand(config.passes, in_features, generator=torch.Generator().manual_seed(0))
        self.register_buffer("masks", (draws >= config.rate) / (1 - config.rate), persistent=False)

    def sampled_logits(self, features: Tensor) -> Tensor:
        """[B, R, D] to [B, R, passes, K]. Masking the weights is masking the features, in far less memory."""
        layer, features = self.classifier, features.float()
        if isinstance(layer, CosineLinear):  # the mask comes after the normalisation
            features, weight = F.normalize(features, dim=-1, eps=1e-5), layer.scale * F.normalize(layer.weight, dim=1)
        else:
            weight = layer.weight
        with torch.autocast(features.device.type, enabled=False):
            return torch.einsum("brd,pkd->brpk", features, self.masks[:, None] * weight) + getattr(layer, "bias", 0)

    def score(self, features: Tensor) -> RoiScores:
        samples = self.sampled_logits(features)
        logits, probabilities = samples.mean(2), samples.softmax(-1)
        scores, entropies = self.score_logits(logits), torch.special.entr(probabilities).sum(-1)
        unsure = scores.aleatoric > self.config.entropy_threshold
        # Unknown then takes the top logit, and all the others become 0.
        unknown = (logits.amax(-1) - math.log(_RIVALS)).sigmoid()
        return replace(
            scores,
            known=scores.known * ~unsure[..., None],
            unknown=unknown,
            discovered=unsure & (unknown > self.config.unknown_floor),
            aleatoric=entropies.mean(2),
            epistemic=(torch.special.entr(probabilities.mean(2)).sum(-1) - entropies.mean(2)).clamp(min=0),
        )
