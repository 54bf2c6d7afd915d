"""Layers that backbones and detectors share."""

from itertools import chain
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from edet.ops.convolution import Activation, Geometry, Kernel, compute_dtype

# Outside the modules, which must stay fit to copy and pickle.
_prepared: WeakKeyDictionary[nn.Module, tuple[object, Kernel]] = WeakKeyDictionary()


class Convolving(nn.Module):
    """A module that amounts to one convolution. If it is frozen and runs in reduced precision, it builds its kernel
    once: folding and casting would take a good part of the convolution's own time."""

    def kernel(self) -> Kernel:
        raise NotImplementedError

    def convolve(self, x: Tensor, activation: Activation = "none", residual: Tensor | None = None) -> Tensor:
        if compute_dtype(x) == torch.float32 or torch.compiler.is_compiling():
            return self.kernel()(x, activation, residual)
        state = list(chain(self.parameters(), self.buffers()))
        # A fused optimiser changes a weight and not its version, so only frozen ones are kept.
        if any(tensor is not None and tensor.requires_grad for tensor in (x, residual, *state)):
            _prepared.pop(self, None)
            return self.kernel()(x, activation, residual)
        key = compute_dtype(x), [(tensor.data_ptr(), tensor.is_inference() or tensor._version) for tensor in state]
        if self not in _prepared or _prepared[self][0] != key:
            _prepared[self] = key, self.kernel().prepared(x)
        return _prepared[self][1](x, activation, residual)


class Conv2d(Convolving, nn.Conv2d):
    """`nn.Conv2d` with zero padding, by the routes of `Kernel`."""

    def kernel(self) -> Kernel:
        assert isinstance(self.padding, tuple)
        return Kernel(self.weight, self.bias, Geometry(self.padding, self.stride, self.dilation, self.groups))

    def forward(self, input: Tensor) -> Tensor:
        return self.convolve(input)


def fold(norm: dict[str, Tensor], eps: float) -> tuple[Tensor, Tensor]:
    """The scale and shift [C] that a batch norm with this state applies outside training."""
    scale = norm["weight"] * (norm["running_var"] + eps).rsqrt()
    return scale, norm["bias"] - norm["running_mean"] * scale


def scaled(kernel: Kernel, scale: Tensor, shift: Tensor) -> Kernel:
    """A bias-free kernel, followed by a scale and shift [K]."""
    return Kernel(kernel.weight * scale[:, None, None, None], shift, kernel.geometry)


def fan_in_initialized[Layer: (nn.Conv2d, nn.Linear)](layer: Layer) -> Layer:
    """Weights of variance 1 / fan-in and no bias, as detectron2 starts its pyramid and towers."""
    nn.init.kaiming_uniform_(layer.weight, a=1)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
