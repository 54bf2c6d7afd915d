"""Reading a feature pyramid at chosen places, with one call for all images and levels.

B images, C channels, P positions over all levels, R boxes an image.
"""

from functools import cached_property, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from edet.ops.boxes import area

_SAMPLES_PER_BIN = 2  # along each axis
_SAMPLES_PER_MEAN = 6  # likewise


class Pyramid:
    def __init__(self, maps: list[Tensor], strides: tuple[int, ...]) -> None:
        """maps: one [B, C, H, W] a level, finest first."""
        self.maps = maps
        self.strides = strides
        self.shapes = tuple((level.shape[2], level.shape[3]) for level in maps)

    @cached_property
    def rows(self) -> Tensor:
        """float32 [B, P, C]: every position's features, level by level and row by row."""
        return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in self.maps], 1).float()

    @cached_property
    def _layout(self) -> Tensor:
        """[4, levels]: each level's height, width, stride and first position."""
        heights, widths = torch.tensor(self.shapes).T
        starts = (heights * widths).cumsum(0) - heights * widths
        layout = torch.stack([heights, widths, torch.tensor(self.strides), starts])
        return layout.to(self.maps[0].device, non_blocking=True)

    def _first_rows(self, level: Tensor) -> Tensor:
        """Where each of the levels [B, N] starts among the B × P flattened rows."""
        images, positions, _ = self.rows.shape
        return self._layout[3, level] + positions * torch.arange(images, device=level.device)[:, None]

    def neighbourhoods(self, positions: Tensor) -> Tensor:
        """The zero-padded 3 × 3 patches around positions [B, N]: [B, N, 3, 3, C]."""
        level = torch.bucketize(positions, self._layout[3], right=True) - 1
        height, width, _, start = self._layout[:, level, None, None]
        offsets = torch.arange(-1, 2, device=positions.device)
        within_level = positions[..., None, None] - start
        y, x = within_level // width + offsets[:, None], within_level % width + offsets
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        index = self._first_rows(level)[..., None, None] + (y * width + x) * inside
        return self.rows.flatten(0, 1).index_select(0, index.flatten()).unflatten(0, index.shape) * inside[..., None]

    def roi_align(self, boxes: Tensor, size: int, levels: int) -> Tensor:
        """Aligned RoIAlign of boxes [B, R, 4], each from the one of the first `levels` that suits its size.

        A bin is a weighted sum of 16 rows (2 × 2 samples of 4 corners), which is what `embedding_bag`
        computes. Returns [B, R, size, size, C].
        """
        # The FPN paper's Eq. 1: a box of side 224 reads stride 16.
        suited_stride = area(boxes).sqrt() * (16 / 224)
        level = (suited_stride / self.strides[0] + 1e-8).log2().floor().clamp(0, levels - 1).long()
        height, width, stride, _ = self._layout[:, level]
        x1, y1, x2, y2 = (boxes / stride[..., None] - 0.5).unbind(-1)
        y, y_weight = _taps(y1, y2, height, size)
        x, x_weight = _taps(x1, x2, width, size)
        line_starts = self._first_rows(level)[..., None, None] + y * width[..., None, None]
        index = line_starts[:, :, :, None, :, None] + x[:, :, None, :, None, :]
        weight = y_weight[:, :, :, None, :, None] * x_weight[:, :, None, :, None, :]
        taps = (2 * _SAMPLES_PER_BIN) ** 2
        index, weight, rows = index.reshape(-1, taps), weight.reshape(-1, taps), self.rows.flatten(0, 1)
        if torch.compiler.is_exporting():  # ONNX would loop over the bags
            pooled = reduce(torch.add, (rows[index[:, tap]] * weight[:, tap, None] for tap in range(taps)))
        else:
            pooled = F.embedding_bag(index, rows, per_sample_weights=weight, mode="sum")
        return pooled.view(*boxes.shape[:2], size, size, -1)


def box_means(level: Tensor, stride: int, boxes: Tensor) -> Tensor:
    """The mean of bilinear samples of a map [B, C, H, W] over each of the boxes [B, R, 4]: float32 [B, R, C]."""
    x1, y1, x2, y2 = (boxes / stride - 0.5).unbind(-1)
    fractions = (torch.arange(_SAMPLES_PER_MEAN, device=boxes.device) + 0.5) / _SAMPLES_PER_MEAN

    def shares(low: Tensor, high: Tensor, length: int) -> Tensor:
        cells = torch.arange(length, device=boxes.device)
        at = (low[..., None] + fractions * (high - low)[..., None]).clamp(min=0).minimum(cells[-1])
        return (1 - (at[..., None] - cells).abs()).clamp(min=0).mean(-2)

    weights = shares(y1, y2, level.shape[2])[..., :, None] * shares(x1, x2, level.shape[3])[..., None, :]
    with torch.autocast(boxes.device.type, enabled=False):
        return weights.flatten(2) @ level.float().flatten(2).mT


def _taps(low: Tensor, high: Tensor, length: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """Along one axis, the cells that each bin reads and their weights: [B, R] to two [B, R, bins, 4]."""
    samples = bins * _SAMPLES_PER_BIN
    fractions = (torch.arange(samples, device=low.device) + 0.5) / samples
    last = length[..., None] - 1
    at = (low[..., None] + fractions * (high - low)[..., None]).clamp(min=0).minimum(last)
    before = at.long()
    cells = torch.stack([before, (before + 1).minimum(last)], -1)
    weights = torch.stack([1 - at.frac(), at.frac()], -1) / _SAMPLES_PER_BIN
    return cells.view(*low.shape, bins, -1), weights.view(*low.shape, bins, -1)
