"""Dense and deformable attention."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edet.models.detr.grid import Grid
from edet.ops.deformable import deformable_sample


def linear(in_features: int, out_features: int) -> nn.Linear:
    """As the DETRs start their transformers."""
    layer = nn.Linear(in_features, out_features)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.output = (linear(width, width) for _ in range(4))

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None) -> Tensor:
        """queries [B, Q, D]; keys and values [B, P, D]; visible, bool and broadcast to [B, heads, Q, P]."""
        q, k, v = (
            layer(tokens).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer, tokens in ((self.query, queries), (self.key, keys), (self.value, values))
        )
        # A CPU's backward kernel is quicker in float32 than in bf16, up to four times for a hundred queries.
        dtype = torch.promote_types(q.dtype, torch.float32) if q.is_cpu and q.requires_grad else q.dtype
        with torch.autocast(q.device.type, enabled=False):
            attended = F.scaled_dot_product_attention(q.to(dtype), k.to(dtype), v.to(dtype), visible)
        return self.output(attended.transpose(1, 2).flatten(2))


class DeformableAttention(nn.Module):
    """Each head reads a few points a level, near the query's reference point or within its reference box."""

    def __init__(self, width: int, heads: int, levels: int, points: int) -> None:
        super().__init__()
        self.heads, self.levels, self.points = heads, levels, points
        self.offsets, self.weights = (linear(width, heads * levels * points * each) for each in (2, 1))
        self.value, self.output = linear(width, width), linear(width, width)
        with torch.no_grad():  # at first each head looks evenly along a ray of its own
            angles = torch.arange(heads) * (2 * math.pi / heads)
            rays = F.normalize(torch.stack([angles.cos(), angles.sin()], -1), p=math.inf, dim=-1)
            steps = torch.arange(1, points + 1)[:, None]
            self.offsets.bias.view(heads, levels, points, 2).copy_(rays[:, None, None] * steps)
            self.offsets.weight.zero_()
            self.weights.weight.zero_()

    def forward(self, queries: Tensor, references: Tensor, memory: Tensor, grid: Grid) -> Tensor:
        """queries [B, Q, D]; references [B or 1, Q, 2 or 4] as fractions of the image; memory [B, P, D]."""
        values = self.value(memory)
        if grid.inside is not None:
            values = values * grid.inside[..., None]
        by_head, exact = (*queries.shape[:2], self.heads, -1), references.dtype
        # Coordinates first and points last: all that follows then runs over long rows, and not over pairs.
        offsets = self.offsets(queries).view(*by_head, 2).permute(4, 0, 2, 1, 3)
        offsets = offsets.to(exact, memory_format=torch.contiguous_format, copy=True)
        weights = self.weights(queries).view(by_head).transpose(1, 2).softmax(-1, dtype=exact)
        on_levels = grid.on_levels(references)[:, :, None].repeat_interleave(self.points, -1)
        # Offsets count cells from a point, and half sides over the number of points from a box's centre.
        if references.shape[-1] == 4:
            unit = on_levels[2:] / (2 * self.points)
        else:
            unit = (1 / grid.level_sizes.T).repeat_interleave(self.points, -1).view(2, 1, 1, 1, -1)
        points = torch.addcmul(on_levels[:2], offsets, unit)
        return self.output(deformable_sample(values.unflatten(-1, (self.heads, -1)), grid.shapes, points, weights))
