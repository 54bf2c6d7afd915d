"""Layers that backbones and detectors share."""

from typing import TypeVar

from torch import Tensor, nn

from edet.ops import winograd

Layer = TypeVar("Layer", nn.Conv2d, nn.Linear)


class Conv2d(nn.Conv2d):
    """`nn.Conv2d` that takes the Winograd route where that is faster."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        geometry = (self.kernel_size, self.stride, self.padding, self.dilation, self.groups)
        if geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and winograd.pays_off(input, weight):
            return winograd.conv3x3(input, weight, bias)
        return super()._conv_forward(input, weight, bias)


def fold(norm: dict[str, Tensor], eps: float) -> tuple[Tensor, Tensor]:
    """The scale and shift [C] that a batch norm with this state applies outside training."""
    scale = norm["weight"] * (norm["running_var"] + eps).rsqrt()
    return scale, norm["bias"] - norm["running_mean"] * scale


class FoldedConv2d(Conv2d):
    """A bias-free convolution and the frozen batch norm after it, in one pass over the activations.

    The norm's scale multiplies the kernel on each call. Merging it in once would change what SGD and
    weight decay see.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        geometry = {key: getattr(conv, key) for key in ("kernel_size", "stride", "padding", "dilation", "groups")}
        super().__init__(conv.in_channels, conv.out_channels, bias=False, device="meta", **geometry)
        self.weight = conv.weight
        scale, shift = fold(norm.state_dict(), norm.eps)
        self.register_buffer("scale", scale)
        self.register_buffer("shift", shift)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight * self.scale[:, None, None, None], self.shift)


def fan_in_initialized(layer: Layer) -> Layer:
    """Weights of variance 1 / fan-in and no bias, as detectron2 starts its pyramid and towers."""
    nn.init.kaiming_uniform_(layer.weight, a=1)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
