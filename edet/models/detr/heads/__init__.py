"""Class heads. Each module here is one method, and `model.head.name` picks it by file name.

A module defines `Config`, a `ClassHeadConfig` whose `build` returns its `ClassHead`.
"""

import math
from abc import ABC, abstractmethod

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from edet.evidential import Beta, Dirichlet, Float32Linear
from edet.evidential.beta import binary_entropy
from edet.models.detr.outputs import Assignment
from edet.settings import Settings

_PRIOR_LOG_ODDS = math.log(0.01 / 0.99)  # of a class that has not been trained
# A sigmoid has no evidence against. With this much on both sides, the +1 in α and β adds at most 0.0025 to p.
_COMMON_LOG_EVIDENCE = 6.0


class ClassHead(nn.Module, ABC):
    """One linear layer, or one for each decoder layer. Unless a method says otherwise, it ends in a sigmoid.

    Heads exchange trained classes as evidence: rows [K, D + 1] of weights and bias for a class, and against it.
    """

    def __init__(self, config: ClassHeadConfig, width: int, num_classes: int, layers: int) -> None:
        super().__init__()
        self.config, self.num_classes = config, num_classes
        rows = self.from_evidence(*_untrained(num_classes, width))
        self.layers = nn.ModuleList(Float32Linear(width, len(rows)) for _ in range(layers))
        with torch.no_grad():
            for layer in self.layers:
                layer.get_parameter("bias").copy_(rows[:, -1])

    def forward(self, features: Tensor, layer: int = 0) -> Tensor:
        """[..., D] to logits [..., C]"""
        return self.layers[layer % len(self.layers)](features)

    @abstractmethod
    def loss(self, logits: Tensor, assignment: Assignment, progress: float) -> dict[str, Tensor]:
        """Weighted terms for logits [L, B, Q, C]: this batch's part of the global batch's loss."""

    def probabilities(self, logits: Tensor) -> Tensor:
        """[..., C] to [..., K]"""
        return logits.sigmoid()

    def scores(self, logits: Tensor) -> Tensor:
        """[..., K]: what detections report. Training sees only the probabilities."""
        return self.probabilities(logits)

    def distribution(self, logits: Tensor) -> Beta | None:
        """Over those probabilities, if the head predicts one."""
        return None

    def uncertainties(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """u and the aleatoric uncertainty, each [..., K]. For a point estimate, u restates the energy score."""
        entropy = binary_entropy(self.probabilities(logits))
        return Dirichlet(logits).uncertainty[..., None].expand_as(entropy), entropy

    def to_evidence(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return _sigmoid_evidence(rows)

    def from_evidence(self, in_favour: Tensor, against: Tensor) -> Tensor:
        return in_favour - against

    @torch.no_grad()
    def take_classes(self, earlier: ClassHead, sources: list[int]) -> None:
        """Class k continues from the earlier head's class `sources[k]`, or starts untrained where that is −1."""
        for ours, theirs in zip(self.layers, earlier.layers, strict=True):
            sides = zip(earlier.to_evidence(_rows(theirs)), _untrained(1, _rows(ours).shape[1] - 1), strict=True)
            rows = self.from_evidence(*(torch.cat(side)[sources] for side in sides))
            ours.load_state_dict({"weight": rows[:, :-1], "bias": rows[:, -1]})


def _sigmoid_evidence(rows: Tensor) -> tuple[Tensor, Tensor]:
    against = torch.zeros_like(rows)
    against[:, -1] = _COMMON_LOG_EVIDENCE
    return rows + against, against


def _untrained(num_classes: int, width: int) -> tuple[Tensor, Tensor]:
    rows = torch.zeros(num_classes, width + 1)
    rows[:, -1] = _PRIOR_LOG_ODDS
    return _sigmoid_evidence(rows)


def _rows(layer: nn.Module) -> Tensor:
    return torch.cat([layer.get_parameter("weight"), layer.get_parameter("bias")[:, None]], 1)


class ClassHeadConfig(Settings, ABC):
    name: str
    weight: NonNegativeFloat = 1.0

    @abstractmethod
    def build(self, width: int, classes: tuple[str, ...], layers: int) -> ClassHead:
        """`layers` is 1 if the decoder layers share their head."""

    def for_objectness(self) -> ClassHeadConfig:
        """This method for a head whose one class is "object"."""
        return self
