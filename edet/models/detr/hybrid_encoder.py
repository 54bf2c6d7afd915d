"""RT-DETR's encoder: attention on the coarsest map alone, then convolutions that fuse the three maps."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edet.models.detr.attention import Attention
from edet.models.detr.base import SetDetectorConfig
from edet.models.detr.grid import flatten, frequencies
from edet.models.detr.transformer import EncoderLayer
from edet.models.layers import Conv2d, Convolving, fold, scaled
from edet.ops.convolution import Kernel

_REP_BLOCKS = 3


class ConvNorm(Convolving):
    """A convolution and a live batch norm, which become one convolution outside training."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, activated: bool = True) -> None:
        super().__init__()
        self.conv = Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.norm, self.activated = nn.BatchNorm2d(outputs), activated

    def kernel(self) -> Kernel:
        return scaled(self.conv.kernel(), *fold(self.norm.state_dict(keep_vars=True), self.norm.eps))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return self.convolve(x, "silu" if self.activated else "none")
        y = self.norm(self.conv(x))
        return F.silu(y) if self.activated else y


class _RepBlock(Convolving):
    """A 3 × 3 and a 1 × 1 branch (RepVGG), which become one kernel outside training."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.wide, self.narrow = (ConvNorm(width, width, kernel, activated=False) for kernel in (3, 1))

    def kernel(self) -> Kernel:
        wide, narrow = self.wide.kernel(), self.narrow.kernel()
        assert wide.bias is not None and narrow.bias is not None
        return Kernel(wide.weight + F.pad(narrow.weight, (1, 1, 1, 1)), wide.bias + narrow.bias, wide.geometry)

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(self.wide(x).add_(self.narrow(x))) if self.training else self.convolve(x, "silu")


class _Fusion(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.main, self.bypass = ConvNorm(2 * width, hidden), ConvNorm(2 * width, hidden)
        self.blocks = nn.Sequential(*(_RepBlock(hidden) for _ in range(_REP_BLOCKS)))
        self.output = nn.Identity() if hidden == width else ConvNorm(hidden, width)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        both = torch.cat([first, second], 1)
        return self.output(self.blocks(self.main(both)) + self.bypass(both))


class HybridEncoder(nn.Module):
    def __init__(self, config: SetDetectorConfig, channels: list[int], width: int, fusion_width: int) -> None:
        """It works at `width`, and hands the decoder `config.width`."""
        super().__init__()
        steps = range(len(channels) - 1)
        self.projections = nn.ModuleList(ConvNorm(count, width, activated=False) for count in channels)
        self.layers = nn.ModuleList(
            EncoderLayer(Attention(width, config.attention_heads), width, config.encoder_hidden, config.dropout, True)
            for _ in range(config.encoder_layers)
        )
        self.laterals = nn.ModuleList(ConvNorm(width, width) for _ in steps)
        self.top_down = nn.ModuleList(_Fusion(width, fusion_width) for _ in steps)
        self.reductions = nn.ModuleList(ConvNorm(width, width, 3, stride=2) for _ in steps)
        self.bottom_up = nn.ModuleList(_Fusion(width, fusion_width) for _ in steps)
        self.outputs = nn.ModuleList(ConvNorm(width, config.width, activated=False) for _ in channels)

    def forward(self, maps: list[Tensor]) -> Tensor:
        """One [B, C, H, W] a level, finest first, to [B, P, D]."""
        *finer, level = (project(level) for project, level in zip(self.projections, maps, strict=True))
        level, coarser = self._attend(level), []
        for lateral, fuse in zip(self.laterals, self.top_down, strict=True):
            coarser.append(lateral(level))
            level = fuse(F.interpolate(coarser[-1], scale_factor=2.0), finer.pop())
        levels = [level]
        for reduce, fuse in zip(self.reductions, self.bottom_up, strict=True):
            levels.append(fuse(reduce(levels[-1]), coarser.pop()))
        return flatten([project(level) for project, level in zip(self.outputs, levels, strict=True)])

    def _attend(self, level: Tensor) -> Tensor:
        _, channels, height, width = level.shape
        cells = torch.cartesian_prod(*(torch.arange(side, device=level.device) for side in (height, width)))
        angles = cells[..., None] * frequencies(channels // 4, level.device)
        positions, tokens = torch.stack([angles.sin(), angles.cos()], 2).flatten(1), flatten([level])
        for layer in self.layers:
            placed = tokens + positions
            tokens = layer(tokens, placed, placed, tokens, None)
        return tokens.unflatten(1, (height, width)).permute(0, 3, 1, 2)
