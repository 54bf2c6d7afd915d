"""EOD's head and training, with its memory bank used to predict too: a box must resemble its class."""

from dataclasses import replace
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from edet.models.rcnn.contrastive import ContrastiveConfig
from edet.models.rcnn.heads import Head, RoiScores, dirichlet
from edet.settings import Fraction


class Config(dirichlet.Config):
    contrastive: ContrastiveConfig = ContrastiveConfig()
    foreground_threshold: Fraction = 1.0
    least_likeness: float = Field(default=0.75, ge=-1, le=1)  # the cosine between a box and its class's prototype
    novelty_power: NonNegativeFloat = 0.0  # an unknown's score is multiplied by 1 − its best cosine to this power

    def build(self, in_features: int, num_classes: int) -> Head:
        return PrototypeHead(self, in_features, num_classes)

    def without_thresholds(self) -> Self:
        return super().without_thresholds().model_copy(update={"least_likeness": -1.0})

    def by_likeness(self, scores: RoiScores, likeness: Tensor) -> RoiScores:
        """likeness: [B, R, C]. An unknown ranks by being some object, with little evidence, of no remaining class."""
        known = scores.known * (likeness >= self.least_likeness)
        any_object, best, u = scores.known.sum(-1), known.amax(-1), scores.uncertainty
        discovered = (best < 1 - any_object) & (u > self.background_threshold)
        novelty = (1 - likeness.amax(-1)).clamp(0, 1) ** self.novelty_power
        unknown = (any_object * u * (1 - best)).sqrt() * novelty
        return replace(scores, known=known, unknown=unknown, discovered=discovered)


class PrototypeHead(dirichlet.EvidentialHead):
    config: Config

    def score(self, features: Tensor) -> RoiScores:
        assert self.contrastive is not None
        scores = super().score(features)
        embeddings = F.normalize(self.contrastive.embed(features), dim=-1)
        prototypes = F.normalize(self.contrastive.bank.centroids, dim=-1)
        with torch.autocast(features.device.type, enabled=False):
            return self.config.by_likeness(scores, embeddings @ prototypes.T)
