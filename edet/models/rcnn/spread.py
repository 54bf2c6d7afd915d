"""E-DETR's box distribution on Faster R-CNN."""

from typing import Literal

import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from edet.models.box_spread import describe_spread, own_sides, spread_layer, spread_loss
from edet.models.rcnn.rois import SampledRois
from edet.ops.boxes import to_centres
from edet.settings import Settings
from edet.structures import BoxSpread


class BoxHeadConfig(Settings):
    name: Literal["point", "nig"] = "point"
    nig_weight: PositiveFloat = 0.5
    regularizer_weight: NonNegativeFloat = 0.01  # λ


class SpreadHead(nn.Module):
    """It reads the box tower and passes no gradient back, so the boxes are as accurate as without it."""

    def __init__(self, config: BoxHeadConfig, in_features: int) -> None:
        super().__init__()
        self.config, self.layer = config, spread_layer(in_features)

    def forward(self, features: Tensor) -> Tensor:
        """[..., D] to raw spreads [..., 12]. The norm keeps its step size apart from the tower's scale."""
        return self.layer(F.layer_norm(features.detach().float(), features.shape[-1:]))

    def loss(self, features: Tensor, boxes: Tensor, rois: SampledRois) -> Tensor:
        """features [B, F, D] and predicted boxes [B, F, 4] of the foreground slots."""
        first = (slice(None), slice(rois.foreground_slots))
        predicted = to_centres(boxes.detach())
        targets = to_centres(rois.objects[first]).where(rois.foreground[first][..., None], predicted)
        losses = spread_loss(predicted, self(features), targets, own_sides(predicted), self.config.regularizer_weight)
        return self.config.nig_weight * rois.mean(losses * rois.foreground[first])

    def describe(self, features: Tensor, boxes: Tensor) -> BoxSpread:
        """In the pixels of boxes [..., 4]."""
        return describe_spread(self(features), own_sides(to_centres(boxes)))
