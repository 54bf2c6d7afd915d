"""E-DETR's box head: a Normal-Inverse-Gamma distribution for each of centre and size (Eqs. 11–17)."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from edet.models.box_spread import describe_spread, own_sides, spread_layer, spread_loss
from edet.models.detr.box_heads import point
from edet.structures import BoxSpread


class Config(point.Config):
    l1_weight: NonNegativeFloat = 0.0  # Eq. 16 has Eq. 15 in its place
    nig_weight: PositiveFloat = 0.1
    regularizer_weight: NonNegativeFloat = 0.01  # λ
    trains_mean: bool = True  # if not, Eq. 15 fits the spread to an error that it cannot change
    relative: bool = True  # errors count in widths and heights of the predicted box, not of the image

    def build(self, width: int, layers: int, shared: bool) -> point.BoxHead:
        return NigBoxHead(self, width, layers, shared)


class NigBoxHead(point.BoxHead):
    config: Config

    def __init__(self, config: Config, width: int, layers: int, shared: bool) -> None:
        super().__init__(config, width, layers, shared)
        # Never shared: the first layer gives a whole spread, and the others a correction.
        self.spreads = nn.ModuleList(spread_layer(width, correction=layer > 0) for layer in range(layers))

    def spread_change(self, hidden: Tensor, layer: int) -> Tensor:
        return self.spreads[layer](hidden)

    def losses(self, boxes: Tensor, spreads: Tensor, targets: Tensor) -> dict[str, Tensor]:
        means = boxes if self.config.trains_mean else boxes.detach()
        loss = spread_loss(means, spreads, targets, self._unit(boxes), self.config.regularizer_weight)
        return {**super().losses(boxes, spreads, targets), "nig": self.config.nig_weight * loss}

    def describe(self, boxes: Tensor, spreads: Tensor) -> BoxSpread:
        return describe_spread(spreads, self._unit(boxes))

    def _unit(self, boxes: Tensor) -> Tensor:
        return own_sides(boxes) if self.config.relative else torch.ones_like(boxes)
