"""Classification heads. Each module here is one method, and `model.head.name` picks it by file name.

A module defines `Config`, a `HeadConfig` whose `build` returns its `Head`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from edet.evidential import CosineLinear
from edet.models.rcnn.rois import SampledRois
from edet.settings import Settings, parse_method


@dataclass(frozen=True)
class RoiScores:
    known: Tensor  # [B, R, C] class probabilities
    unknown: Tensor  # [B, R] in [0, 1], the RoI's score if it ends up unknown
    rejected: Tensor  # bool [B, R]: a known detection from this RoI becomes unknown
    discovered: Tensor  # bool [B, R]: the RoI is an unknown even if it gives no known detection
    uncertainty: Tensor  # [B, R]
    aleatoric: Tensor  # [B, R]
    epistemic: Tensor  # [B, R]

    @classmethod
    def closed_set(cls, known: Tensor, uncertainty: Tensor, aleatoric: Tensor, epistemic: Tensor) -> Self:
        """With no RoI unknown."""
        zero = torch.zeros_like(uncertainty)
        return cls(known, zero, zero.bool(), zero.bool(), uncertainty, aleatoric, epistemic)


class Head(nn.Module, ABC):
    @abstractmethod
    def loss(self, features: Tensor, rois: SampledRois, progress: float) -> dict[str, Tensor]:
        """Weighted terms for features [B, R, D], as `Detector.loss` describes them."""

    @abstractmethod
    def score(self, features: Tensor) -> RoiScores:
        """features: [B, R, D]"""

    def finish_step(self) -> None:
        """Called on every rank after each optimiser step."""
        for module in self.modules():
            if isinstance(module, CosineLinear):
                module.renormalize()

    def fit(self, examples: Iterable[tuple[Tensor, SampledRois]]) -> None:
        """With `NEEDS_FITTING`, called once after training with features [B, R, D] and their RoIs on `data.fit`.
        An RoI on an unknown object has the label −1."""


class HeadConfig(Settings, ABC):
    NEEDS_FITTING: ClassVar[bool] = False
    SAYS_UNKNOWN: ClassVar[bool] = False

    name: str
    cosine_scale: PositiveFloat | None = 20.0  # null gives a linear classifier

    @abstractmethod
    def build(self, in_features: int, num_classes: int) -> Head:
        """`num_classes` counts the known classes, without background."""

    def without_thresholds(self) -> Self:
        return self


def parse_head_config(values: Any) -> Any:
    return parse_method(values, __name__, "softmax")
