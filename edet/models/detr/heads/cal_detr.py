"""Cal-DETR (Munir et al. 2023): the focal loss on logits damped by their spread over layers, and on mixed logits."""

from typing import Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from edet.models.detr.heads import ClassHead, focal
from edet.models.detr.outputs import Assignment
from edet.settings import Fraction


class Config(focal.Config):
    modulation: Literal["subtract", "scale"] = "subtract"  # z − u, as the authors' code computes it, or z (1 − u)
    mixing_weight: NonNegativeFloat = 0.5
    own_share: Fraction = 0.9

    def build(self, width: int, classes: tuple[str, ...], layers: int) -> ClassHead:
        return CalDetrHead(self, width, len(classes), layers)


class CalDetrHead(focal.FocalHead):
    config: Config

    def loss(self, logits: Tensor, assignment: Assignment, progress: float) -> dict[str, Tensor]:
        logits = self.modulated(logits)
        mixing = assignment.per_object(self.focal_losses(*self.mixed(logits, assignment.present)))
        return {**super().loss(logits, assignment, progress), "mixing": self.config.mixing_weight * mixing}

    def modulated(self, logits: Tensor) -> Tensor:
        """The last of logits [L, B, Q, K], changed by u = tanh(its variance over the layers)."""
        if len(logits) == 1:  # an encoder's proposals
            return logits
        u, last = logits.var(0).tanh(), logits[-1:]
        return torch.cat([logits[:-1], last - u if self.config.modulation == "subtract" else last * (1 - u)])

    def mixed(self, logits: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and targets [L, B, Q, K], with each matched query moved towards the prototype of its layer's M
        matched queries in this pass: (1 / M) Σ z_i / n_i, where n_i of them share i's class."""
        share, matched = self.config.own_share, present.any(-1, keepdim=True)
        counts = present.sum((1, 2), keepdim=True)
        total = counts.sum(-1, keepdim=True)
        weights = (present / counts.clamp(min=1)).sum(-1, keepdim=True) / total.clamp(min=1)
        prototype = (weights * logits).sum((1, 2), keepdim=True)
        targets = torch.where(present, share, (counts > 0) * (1 - share) / (total - 1).clamp(min=1)) * matched
        return torch.where(matched, share * logits + (1 - share) * prototype, logits), targets.to(logits)
