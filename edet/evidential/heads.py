"""Output layers. They run in float32 under autocast: in bf16 a logit of 16 moves evidence in steps of 13%."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edet.evidential.beta import Beta
from edet.evidential.dirichlet import Dirichlet
from edet.evidential.nig import NormalInverseGamma
from edet.evidential.special import at_least_float32


def _linear(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    with torch.autocast(features.device.type, enabled=False):
        exact_bias = None if bias is None else at_least_float32(bias)
        return F.linear(at_least_float32(features), at_least_float32(weight), exact_bias)


class Float32Linear(nn.Linear):
    """`nn.Linear` that ignores autocast, with weights drawn from N(0, std²) and no initial bias."""

    def __init__(self, in_features: int, out_features: int, std: float = 0.01) -> None:
        super().__init__(in_features, out_features)
        nn.init.normal_(self.weight, std=std)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return _linear(input, self.weight, self.bias)


class CosineLinear(nn.Module):
    """`scale` × the cosine between the features [..., D] and each class's row: [..., K]."""

    def __init__(self, in_features: int, out_features: int, scale: float = 20.0) -> None:
        super().__init__()
        self.scale = scale
        self.weight = nn.Parameter(F.normalize(torch.randn(out_features, in_features), dim=1))

    def forward(self, features: Tensor) -> Tensor:
        directions = F.normalize(at_least_float32(features), dim=-1, eps=1e-5)
        return self.scale * _linear(directions, F.normalize(at_least_float32(self.weight), dim=1))

    @torch.no_grad()
    def renormalize(self) -> None:
        """Optional, after an optimiser step: outputs stay the same, but rows that grow would learn slower."""
        self.weight.copy_(F.normalize(self.weight, dim=1))


class DirichletHead(nn.Module):
    """Replaces a classifier's last layer. Linear by default; cosine if `cosine_scale` is given."""

    def __init__(self, in_features: int, num_classes: int, cosine_scale: float | None = None) -> None:
        super().__init__()
        self.layer = (
            Float32Linear(in_features, num_classes)
            if cosine_scale is None
            else CosineLinear(in_features, num_classes, cosine_scale)
        )

    def forward(self, features: Tensor) -> Tensor:
        """Features [..., D] to the logits [..., K] that the losses take."""
        return self.layer(features)

    def distribution(self, features: Tensor) -> Dirichlet:
        return Dirichlet(self(features))


class BetaHead(nn.Module):
    """Replaces a multi-label classifier's last layer: one Beta distribution a class."""

    def __init__(self, in_features: int, num_classes: int) -> None:
        super().__init__()
        self.layer = Float32Linear(in_features, 2 * num_classes)

    def forward(self, features: Tensor) -> Tensor:
        """Features [..., D] to the logits [..., K, 2] that the losses take."""
        return self.layer(features).unflatten(-1, (-1, 2))

    def distribution(self, features: Tensor) -> Beta:
        return Beta(self(features))


class NigHead(nn.Module):
    """Replaces a regressor's last layer: one Normal-Inverse-Gamma distribution a value."""

    def __init__(self, in_features: int, num_values: int) -> None:
        super().__init__()
        self.layer = Float32Linear(in_features, 4 * num_values)

    def forward(self, features: Tensor) -> Tensor:
        """Features [..., D] to the outputs [..., V, 4] that the losses take."""
        return self.layer(features).unflatten(-1, (-1, 4))

    def distribution(self, features: Tensor) -> NormalInverseGamma:
        return NormalInverseGamma(self(features))
