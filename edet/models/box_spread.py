"""A Normal-Inverse-Gamma distribution around each of a box's centre and size, for any detector.

Boxes here are `cx cy w h` [..., 4]. A raw spread [..., 12] is ν, α and β for each of them.
"""

import torch
from torch import Tensor

from edet.evidential import Float32Linear, NormalInverseGamma, nig_loss
from edet.structures import BoxSpread

_UNTRAINED = (0.54, 0.54, -4.6)  # raw ν, α and β: ν = 1, α = 2 and a Student-t scale of 0.1
_SMALLEST_SIDE = 1e-3


def spread_layer(in_features: int, correction: bool = False) -> Float32Linear:
    """Gives a raw spread, or a `correction` to one, which starts at zero."""
    layer = Float32Linear(in_features, 4 * len(_UNTRAINED), std=0)
    if not correction:
        with torch.no_grad():
            layer.bias.copy_(torch.tensor(_UNTRAINED).repeat(4))
    return layer


def own_sides(boxes: Tensor) -> Tensor:
    """[..., 4]: the unit in which errors count in widths and heights of the box itself."""
    sides = boxes.detach()[..., 2:].clamp(min=_SMALLEST_SIDE)
    return torch.cat([sides, sides], -1)


def spread_loss(boxes: Tensor, spreads: Tensor, targets: Tensor, unit: Tensor, regularizer_weight: float) -> Tensor:
    """E-DETR's Eq. 15, summed over the four coordinates: [...]. `unit` [..., 4] is what an error of 1 is."""
    return nig_loss(_outputs(boxes / unit, spreads), targets / unit, regularizer_weight).sum(-1)


def describe_spread(spreads: Tensor, unit: Tensor) -> BoxSpread:
    p = NormalInverseGamma(_outputs(unit, spreads))  # nothing below depends on the mean
    return BoxSpread(p.aleatoric, p.epistemic, p.scale, p.degrees_of_freedom).scaled(unit)


def _outputs(means: Tensor, spreads: Tensor) -> Tensor:
    """To raw (γ, ν, α, β): [..., 4, 4]."""
    return torch.cat([means[..., None], spreads.unflatten(-1, (4, 3))], -1)
