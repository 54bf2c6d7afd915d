"""E-DETR's class head: a Beta distribution for each class (Eqs. 5–9 and 18)."""

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from edet.errors import EdetError, suggest
from edet.evidential import Beta, iou_aware_weight, linear_ramp, self_calibrated_loss, unweighted_probability
from edet.models.detr.heads import ClassHead, ClassHeadConfig
from edet.models.detr.outputs import Assignment
from edet.settings import Ramp


class Config(ClassHeadConfig):
    weight: NonNegativeFloat = 2.0
    iou_aware: bool = True  # Eq. 8
    kappa: NonNegativeFloat = 0.75
    gamma: NonNegativeFloat = 2.0
    class_kappa: dict[str, NonNegativeFloat] = Field(default_factory=dict)  # by name, where a class differs
    class_gamma: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    undo_weight: bool = False  # at test time: takes out of the scores the overconfidence that Eq. 8 puts in
    self_calibration: bool = True  # Eq. 9's |y − p|
    kl_weight: NonNegativeFloat = 0.1  # λ_ann, once annealed
    kl_ramp: Ramp = (0, 2 / 3)

    def build(self, width: int, classes: tuple[str, ...], layers: int) -> ClassHead:
        for name in (*self.class_kappa, *self.class_gamma):
            if name not in classes:
                raise EdetError(f"model.head sets κ or γ for '{name}', which is no class. {suggest(name, classes)}")
        return BetaClassHead(self, width, classes, layers)

    def for_objectness(self) -> ClassHeadConfig:
        return self.model_copy(update={"class_kappa": {}, "class_gamma": {}})


class BetaClassHead(ClassHead):
    config: Config
    kappa: Tensor
    gamma: Tensor

    def __init__(self, config: Config, width: int, classes: tuple[str, ...], layers: int) -> None:
        super().__init__(config, width, len(classes), layers)
        kappa = [config.class_kappa.get(name, config.kappa) for name in classes]
        gamma = [config.class_gamma.get(name, config.gamma) for name in classes]
        self.register_buffer("kappa", torch.tensor(kappa), persistent=False)
        self.register_buffer("gamma", torch.tensor(gamma), persistent=False)

    def loss(self, logits: Tensor, assignment: Assignment, progress: float) -> dict[str, Tensor]:
        config, pairs, present = self.config, _pairs(logits), assignment.present
        weight = iou_aware_weight(pairs, present, assignment.iou, self.kappa, self.gamma) if config.iou_aware else None
        kl_weight = config.kl_weight * linear_ramp(progress, *config.kl_ramp)
        losses = self_calibrated_loss(pairs, present, weight, kl_weight, config.self_calibration)
        return {"class": config.weight * assignment.per_object(losses)}

    def probabilities(self, logits: Tensor) -> Tensor:
        return self.distribution(logits).mean

    def scores(self, logits: Tensor) -> Tensor:
        if self.config.iou_aware and self.config.undo_weight:
            return unweighted_probability(_pairs(logits), self.kappa, self.gamma)
        return super().scores(logits)

    def distribution(self, logits: Tensor) -> Beta:
        return Beta(_pairs(logits))

    def uncertainties(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        p = self.distribution(logits)
        return p.uncertainty, p.aleatoric

    def to_evidence(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return rows[0::2], rows[1::2]

    def from_evidence(self, in_favour: Tensor, against: Tensor) -> Tensor:
        return torch.stack([in_favour, against], 1).flatten(0, 1)


def _pairs(logits: Tensor) -> Tensor:
    """[..., 2K] to [..., K, 2]"""
    return logits.unflatten(-1, (-1, 2))
