"""Rewrites a timm ResNet so that frozen norms, ReLUs and shortcuts cost no pass of their own over the activations."""

from functools import partial
from itertools import pairwise
from typing import Any

from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from edet.models.layers import Conv2d, fold, scaled
from edet.ops.convolution import Kernel


class FoldedConv2d(Conv2d):
    """A bias-free convolution and the frozen batch norm after it.

    The norm's scale stays apart from the weight. Merging them for good would change what SGD and weight decay see.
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

    def kernel(self) -> Kernel:
        return scaled(super().kernel(), self.scale, self.shift)


class _PlainBlock(nn.Module):
    """A residual block of folded convolutions and ReLUs alone, under timm's names."""

    def __init__(self, block: BasicBlock | Bottleneck) -> None:
        super().__init__()
        self.convolutions = [layer for layer in block.children() if isinstance(layer, FoldedConv2d)]
        for number, conv in enumerate(self.convolutions, 1):
            self.add_module(f"conv{number}", conv)
        self.downsample = block.downsample or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self.downsample(x)
        for conv in self.convolutions[:-1]:
            x = conv.convolve(x, "relu")
        return self.convolutions[-1].convolve(x, "relu", shortcut)


def fold_norms(trunk: nn.Module) -> None:
    """Leaves other families alone: only in ResNets do we know that a norm declared after a convolution is the one
    reader of its output."""
    blocks = {name: module for name, module in trunk.named_modules() if isinstance(module, BasicBlock | Bottleneck)}
    if not blocks:
        return
    for path, parent in list(trunk.named_modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and conv.bias is None and type(norm) is nn.BatchNorm2d:
                setattr(parent, conv_name, FoldedConv2d(conv, norm))
                setattr(parent, norm_name, nn.Identity())
                conv_path, norm_path = (f"{path}.{name}".lstrip(".") for name in (conv_name, norm_name))
                trunk.register_load_state_dict_pre_hook(partial(_fold_on_load, conv_path, norm_path, norm.eps))
    for path, block in blocks.items():
        extras = (layer for name, layer in block.named_children() if name != "downsample")
        if all(isinstance(layer, FoldedConv2d | nn.ReLU | nn.Identity) for layer in extras):
            trunk.set_submodule(path, _PlainBlock(block))


def _fold_on_load(
    conv: str, norm: str, eps: float, _: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any
) -> None:
    """Lets a folded convolution load weights in which its norm is still apart, as published ones are."""
    own = f"{prefix}{norm}."
    statistics = {key.removeprefix(own): state.pop(key) for key in list(state) if key.startswith(own)}
    if statistics.keys() >= {"weight", "bias", "running_mean", "running_var"}:
        state[f"{prefix}{conv}.scale"], state[f"{prefix}{conv}.shift"] = fold(statistics, eps)
