"""The sampling step of deformable attention (Zhu et al. 2021), for all images, heads and levels at once.

A bilinear sample is a weighted sum of four rows, which is what `embedding_bag` computes. Each level gets a border
of zeros, and points outside it are moved onto that, so no index needs a mask.

B images, P positions over all levels, H heads of C channels, Q queries, L levels, K points a level.
A bag is one head of one query.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Shapes = tuple[tuple[int, int], ...]

_BORDER = 2  # cells, so that a point on its rim reads zeros on both sides and has no slope
_CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))  # down and right
_CHUNK_POINTS = 2**17  # on a CPU, so that the index arithmetic stays in cache


def deformable_sample(values: Tensor, shapes: Shapes, points: Tensor, weights: Tensor) -> Tensor:
    """Weighted sums of bilinear samples, which read zeros outside a level.

    values [B, P, H, C], level by level and row by row; shapes, each level's height and width;
    points [B, Q, H, L, K, 2], x and y as fractions of the level; weights [B, Q, H, L, K]. Returns [B, Q, H × C].
    """
    dtype = torch.promote_types(values.dtype, torch.float32)
    return _Sample.apply(values, shapes, points.to(dtype), weights.to(dtype)).to(values.dtype)


def _levels(rows: Tensor, shapes: Shapes, border: int = 0) -> list[Tensor]:
    """Views [B, height, width, H, C] of rows [B, P, H, C]."""
    sizes = [(height + 2 * border, width + 2 * border) for height, width in shapes]
    return [part.unflatten(1, size) for part, size in zip(rows.split([h * w for h, w in sizes], 1), sizes, strict=True)]


def _inside(level: Tensor, up: int = 0, left: int = 0) -> Tensor:
    return level[:, _BORDER - up : -_BORDER - up, _BORDER - left : -_BORDER - left]


def _bordered(values: Tensor, shapes: Shapes, dtype: torch.dtype) -> Tensor:
    cells = sum((height + 2 * _BORDER) * (width + 2 * _BORDER) for height, width in shapes)
    table = values.new_zeros(len(values), cells, *values.shape[2:], dtype=dtype)
    for roomy, level in zip(_levels(table, shapes, _BORDER), _levels(values, shapes), strict=True):
        _inside(roomy).copy_(level)
    return table


def _chunks(points: Tensor, shapes: Shapes) -> Iterator[tuple[tuple[slice, slice], Tensor, Tensor, Tensor]]:
    """Some images and queries; their points' four rows of the bordered table, [bags, 4, L × K]; how far each point
    lies from the first of those, [2, bags, L × K]; and the levels' widths and heights, [2, 1, L × K]."""
    images, queries, heads, _, per_level, _ = points.shape
    height, width = torch.tensor(shapes).repeat_interleave(per_level, 0).T
    line = width + 2 * _BORDER
    cells = (line * (height + 2 * _BORDER))[::per_level]
    starts = (cells.cumsum(0) - cells).repeat_interleave(per_level) + cells.sum() * torch.arange(images).view(
        -1, 1, 1, 1
    )
    sizes, line_rows, first_rows, corners = (
        tensor.int().to(points.device, non_blocking=True)
        for tensor in (
            torch.stack([width, height])[:, None],
            line * heads,
            starts * heads + torch.arange(heads)[:, None],
            torch.stack([(down * line + right) * heads for down, right in _CORNERS]),
        )
    )
    sizes, bag = sizes.to(points.dtype), len(line)
    some_images, some_queries = (1, _CHUNK_POINTS // (heads * bag) + 1) if points.is_cpu else (images, queries)
    for image in range(0, images, some_images):
        for query in range(0, queries, some_queries):
            part = slice(image, image + some_images), slice(query, query + some_queries)
            at = points[part].movedim(-1, 0).clone(memory_format=torch.contiguous_format).view(2, -1, bag)
            at.mul_(sizes).add_(_BORDER - 0.5).clamp_(min=0).clamp_(max=sizes + _BORDER)
            x, y = at.nan_to_num(0).int()  # a diverged model's NaN goes into the sum, not into an index
            rows = y.mul_(line_rows).add_(x, alpha=heads).view(len(first_rows[part[0]]), -1, heads, bag)
            yield part, rows.add_(first_rows[part[0]]).view(-1, 1, bag) + corners, at.frac_(), sizes


def _corner_weights(fractions: Tensor, weights: Tensor, out: Tensor) -> None:
    """Fills out [4, bags, L × K]."""
    x, y = fractions
    lower = weights * y
    upper = weights - lower
    torch.sub(upper, torch.mul(upper, x, out=out[1]), out=out[0])
    torch.sub(lower, torch.mul(lower, x, out=out[3]), out=out[2])


class _Sample(torch.autograd.Function):
    """Keeps only its inputs for the backward pass, as the rows and their weights are several times as large."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, shapes: Shapes, points: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(values, points, weights)
        ctx.shapes, table = shapes, _bordered(values, shapes, points.dtype).flatten(0, 2)
        sums = table.new_empty(*weights.shape[:2], values.shape[2:].numel())
        for part, rows, fractions, _ in _chunks(points, shapes):
            row_weights = table.new_empty(rows.shape)
            _corner_weights(fractions, weights[part].reshape(len(rows), -1), row_weights.transpose(0, 1))
            bags = F.embedding_bag(rows.flatten(1), table, per_sample_weights=row_weights.flatten(1), mode="sum")
            sums[part] = bags.view_as(sums[part])
        return sums

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_sums: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        (values, points, weights), shapes = ctx.saved_tensors, ctx.shapes
        table, grad_sums = _bordered(values, shapes, points.dtype), grad_sums.contiguous()
        grad_points, grad_weights = points.new_empty(points.shape), weights.new_empty(weights.shape)
        top_left, row_weights = (
            weights.new_empty(weights.shape, dtype=torch.int32),
            weights.new_empty(4, *weights.shape),
        )
        for part, rows, fractions, sizes in _chunks(points, shapes):
            own, (x, y), shape = weights[part].reshape(len(rows), -1), fractions, weights[part].shape
            top_left[part] = rows[:, 0].reshape(shape)
            _corner_weights(fractions, own, row_weights[:, *part].view(4, *own.shape))
            a, b, c, d = _dots(table.flatten(0, 2), rows, grad_sums[part].view(len(rows), -1)).unbind(1)
            upper, lower = a.lerp(b, x), c.lerp(d, x)
            grad_weights[part] = upper.lerp(lower, y).view(shape)
            slopes = torch.stack([(b - a).lerp_(d - c, y), lower - upper]).mul_(own).mul_(sizes)
            grad_points[part] = slopes.view(2, *shape).movedim(0, -1)

        # The values' gradient is a weighted sum of rows too, once the points are sorted by the cell that they read.
        cells, order = top_left.flatten().sort(stable=True)
        every_row = torch.arange(table.shape[:3].numel(), dtype=torch.int32, device=cells.device)
        offsets = torch.searchsorted(cells, every_row)
        bags, upstream = order // weights.shape[3:].numel(), grad_sums.view(-1, table.shape[3])
        grad_values = table.new_zeros(values.shape)
        for corner, corner_weights in zip(_CORNERS, row_weights.flatten(1), strict=True):
            by_cell = F.embedding_bag(
                bags, upstream, offsets, mode="sum", per_sample_weights=corner_weights.gather(0, order)
            )
            for level, roomy in zip(
                _levels(grad_values, shapes), _levels(by_cell.view_as(table), shapes, _BORDER), strict=True
            ):
                level += _inside(roomy, *corner)
        return grad_values.to(values.dtype), None, grad_points, grad_weights


def _dots(table: Tensor, rows: Tensor, upstream: Tensor) -> Tensor:
    """Each of the rows [bags, 4, L × K] of the table, times its bag's upstream gradient [bags, C]."""
    firsts = torch.arange(0, rows.numel(), rows[0].numel(), dtype=rows.dtype, device=rows.device)
    bags = torch.arange(len(rows), dtype=rows.dtype, device=rows.device)[:, None, None].expand_as(rows).flatten()
    # The one part of embedding_bag's own backward pass that is quick, and it copies no rows.
    dots = torch.ops.aten._embedding_bag_per_sample_weights_backward(upstream, table, rows.flatten(), firsts, bags, 0)
    return dots.view(rows.shape)
