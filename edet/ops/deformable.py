"""The sampling step of deformable attention (Zhu et al. 2021), with one call for all images, heads and levels.

B images, P positions over all levels, H heads of C channels, Q queries, L levels, K points a level.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def deformable_sample(values: Tensor, shapes: tuple[tuple[int, int], ...], points: Tensor, weights: Tensor) -> Tensor:
    """Weighted sums of bilinear samples, which read zeros outside a level. A sample is a weighted sum of four
    rows, so the whole is one `embedding_bag`.

    values [B, P, H, C], level by level and row by row; shapes, each level's height and width;
    points [B, Q, H, L, K, 2], x and y as fractions of the level; weights [B, Q, H, L, K]. Returns [B, Q, H × C].
    """
    images, positions, heads, channels = values.shape
    device, dtype = values.device, torch.promote_types(values.dtype, torch.float32)
    height, width = torch.tensor(shapes).to(device, non_blocking=True).T[..., None]
    starts = (height * width).cumsum(0) - height * width
    x, x_weight = _taps(points[..., 0].to(dtype), width)
    y, y_weight = _taps(points[..., 1].to(dtype), height)

    image = torch.arange(images, device=device).view(-1, 1, 1, 1, 1)
    first_rows = (image * positions + starts) * heads + torch.arange(heads, device=device).view(-1, 1, 1)
    rows = (first_rows + y * (width * heads))[:, None] + x * heads
    row_weights = (y_weight * weights)[:, None] * x_weight
    taps = 4 * weights.shape[-2:].numel()
    rows, row_weights = (t.flatten(0, 1).movedim(0, -2).reshape(-1, taps) for t in (rows, row_weights))
    table = values.reshape(-1, channels).to(dtype)
    sums = F.embedding_bag(rows, table, per_sample_weights=row_weights.to(dtype), mode="sum")
    return sums.view(images, -1, heads * channels).to(values.dtype)


def _taps(fractions: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """Along one axis, the two cells around each point and their weights: [...] to two [2, ...]."""
    at = fractions * length - 0.5
    before = at.detach().floor()
    cells = torch.stack([before, before + 1])
    inside = (cells >= 0) & (cells < length)
    return cells.masked_fill(~inside, 0).long(), torch.stack([1 - (at - before), at - before]) * inside
