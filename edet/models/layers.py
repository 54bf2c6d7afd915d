"""Layers that backbones and detectors share."""

from typing import TypeVar

import torch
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
        assert norm.running_mean is not None and norm.running_var is not None
        with torch.no_grad():
            self.register_buffer("scale", norm.weight * (norm.running_var + norm.eps).rsqrt())
            self.register_buffer("shift", norm.bias - norm.running_mean * self.scale)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight * self.scale[:, None, None, None], self.shift)


def fan_in_initialized(layer: Layer) -> Layer:
    """Weights of variance 1 / fan-in and no bias, as detectron2 starts its pyramid and towers."""
    nn.init.kaiming_uniform_(layer.weight, a=1)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
