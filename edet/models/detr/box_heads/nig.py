"""E-DETR's box head: a Normal-Inverse-Gamma distribution for each of centre and size (Eqs. 11–17)."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from edet.evidential import Float32Linear, NormalInverseGamma, nig_loss
from edet.models.detr.box_heads import point
from edet.structures import BoxSpread

_UNTRAINED = (0.54, 0.54, -4.6)  # raw ν, α and β: ν = 1, α = 2 and a Student-t scale of 0.1
_SMALLEST_SIDE = 1e-3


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
        spreads = [Float32Linear(width, 4 * 3, std=0) for _ in range(layers)]
        with torch.no_grad():
            spreads[0].bias.copy_(torch.tensor(_UNTRAINED).repeat(4))
        self.spreads = nn.ModuleList(spreads)

    def spread_change(self, hidden: Tensor, layer: int) -> Tensor:
        return self.spreads[layer](hidden)

    def losses(self, boxes: Tensor, spreads: Tensor, targets: Tensor) -> dict[str, Tensor]:
        unit = self._unit(boxes)
        outputs = _outputs((boxes if self.config.trains_mean else boxes.detach()) / unit, spreads)
        loss = nig_loss(outputs, targets / unit, self.config.regularizer_weight).sum(-1)
        return {**super().losses(boxes, spreads, targets), "nig": self.config.nig_weight * loss}

    def describe(self, boxes: Tensor, spreads: Tensor) -> BoxSpread:
        p = NormalInverseGamma(_outputs(boxes, spreads))
        return BoxSpread(p.aleatoric, p.epistemic, p.scale, p.degrees_of_freedom).scaled(self._unit(boxes))

    def _unit(self, boxes: Tensor) -> Tensor:
        """[..., 4]: what an error of 1 is, for each of cx, cy, w and h."""
        sides = boxes.detach()[..., 2:].clamp(min=_SMALLEST_SIDE)
        return torch.cat([sides, sides], -1) if self.config.relative else torch.ones_like(boxes)


def _outputs(means: Tensor, spreads: Tensor) -> Tensor:
    """[..., 4] and [..., 12] to raw (γ, ν, α, β): [..., 4, 4]."""
    return torch.cat([means[..., None], spreads.unflatten(-1, (4, 3))], -1)
