"""The feature pyramid network (Lin et al. 2017)."""

import torch.nn.functional as F
from torch import Tensor, nn

from edet.models.backbone import STRIDES
from edet.models.layers import Conv2d, fan_in_initialized
from edet.ops.pyramid import Pyramid


class FeaturePyramid(nn.Module):
    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(fan_in_initialized(Conv2d(count, width, 1)) for count in channels)
        self.output = nn.ModuleList(fan_in_initialized(Conv2d(width, width, 3, padding=1)) for _ in channels)

    def forward(self, maps: list[Tensor]) -> Pyramid:
        """The backbone's maps to P2–P6."""
        merged = [lateral(level) for lateral, level in zip(self.lateral, maps, strict=True)]
        for finer in reversed(range(len(merged) - 1)):
            merged[finer] += F.interpolate(merged[finer + 1], scale_factor=2.0)
        levels = [output(level) for output, level in zip(self.output, merged, strict=True)]
        return Pyramid([*levels, levels[-1][:, :, ::2, ::2]], (*STRIDES, 2 * STRIDES[-1]))
