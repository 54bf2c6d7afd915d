"""A convolution with the addition and activation that follow it, by the fastest route for its input."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from edet.ops import winograd

Activation = Literal["none", "relu", "silu"]

_ONEDNN_NAMES = {"none": "none", "relu": "relu", "silu": "swish"}


class Geometry(NamedTuple):
    padding: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


@dataclass(frozen=True)
class Kernel:
    weight: Tensor  # [K, C / groups, height, width]
    bias: Tensor | None  # [K]
    geometry: Geometry

    def prepared(self, x: Tensor) -> Self:
        """Cast and laid out once, for many inputs like x that need no gradient."""
        dtype = compute_dtype(x)
        weight, bias = self.weight.to(dtype), None if self.bias is None else self.bias.to(dtype)
        if _onednn_fuses(x):
            weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *self.geometry, list(x.shape))
        return replace(self, weight=weight, bias=bias)

    def __call__(self, x: Tensor, activation: Activation = "none", residual: Tensor | None = None) -> Tensor:
        """activation(x [B, C, H, W] convolved, plus `residual`)"""
        padding, stride, dilation, groups = self.geometry
        inputs = (x, self.weight, self.bias, residual)
        learns = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)
        plain_3x3 = (self.weight.shape[2:], padding, stride, dilation, groups) == ((3, 3), (1, 1), (1, 1), (1, 1), 1)
        plain_3x3 &= not (self.weight.is_mkldnn or torch.compiler.is_exporting())
        if plain_3x3 and winograd.pays_off(x, self.weight, learns):
            y = winograd.conv3x3(x, self.weight, self.bias)
        elif not learns and _onednn_fuses(x):
            if residual is None or activation == "relu":
                return self._fused(x, activation, residual)
            y = self._fused(x, "none", None)
        else:
            y = F.conv2d(x, self.weight, self.bias, stride, padding, dilation, groups)
        if residual is not None:
            y += residual
        return y if activation == "none" else getattr(F, activation)(y, inplace=True)

    def _fused(self, x: Tensor, activation: Activation, residual: Tensor | None) -> Tensor:
        """By the operators that torch.compile's own CPU code calls. They ignore autocast."""
        dtype, convolve = compute_dtype(x), torch.ops.mkldnn._convolution_pointwise
        x = x.to(dtype, memory_format=torch.channels_last)
        kernel = self.weight.to(dtype), None if self.bias is None else self.bias.to(dtype), *self.geometry
        if residual is None:
            return convolve(x, *kernel, _ONEDNN_NAMES[activation], [], "")
        return convolve.binary(x, residual.to(dtype), *kernel, "add", None, activation, [], "")


def compute_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def _onednn_fuses(x: Tensor) -> bool:
    if not x.is_cpu or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return False
    dtype = compute_dtype(x)
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
