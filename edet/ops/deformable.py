"""The sampling step of deformable attention (Zhu et al. 2021), for all images, heads and levels at once.

A bilinear sample is a weighted sum of four rows, which is what `embedding_bag` computes. Each level gets a border
of zeros, and points outside it are moved onto that, so no index needs a mask.

B images, P positions over all levels, H heads of C channels, Q queries, L levels, K points a level.
N counts pairs of image and head. Each has a table of R rows, one a cell. A bag is one query of one pair.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from edet.ops.compiling import Compilable

Shapes = tuple[tuple[int, int], ...]

_BORDER = 2  # cells, so that a point on its rim reads zeros on both sides and has no slope
_CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))  # down and right
_CHUNK_POINTS = 2**17  # on a CPU, so that a chunk's tables and indices stay in cache
_CUDA_CHUNK_POINTS = 2**23  # from twice this, the thread index of the kernel behind `_dots` overflows
_COMPILED_POINTS = 2**18  # from this many in a call, compiling the backward pass pays back on a CPU


def deformable_sample(values: Tensor, shapes: Shapes, points: Tensor, weights: Tensor) -> Tensor:
    """Weighted sums of bilinear samples, which read zeros outside a level.

    values [B, P, H, C], level by level and row by row; shapes, each level's height and width;
    points [2, B, H, Q, L × K], x and y as fractions of the level; weights [B, H, Q, L × K]. Returns [B, Q, H × C].
    """
    if torch.compiler.is_exporting():
        return _by_grid_sample(values, shapes, points, weights)
    dtype, pairs = torch.promote_types(values.dtype, torch.float32), weights.shape[:2]
    with torch.autocast(values.device.type, enabled=False):
        sums = _Sample.apply(values, shapes, points.to(dtype).flatten(1, 2), weights.to(dtype).flatten(0, 1))
    return sums.unflatten(0, pairs).transpose(1, 2).flatten(2)


def _by_grid_sample(values: Tensor, shapes: Shapes, points: Tensor, weights: Tensor) -> Tensor:
    """Slower, but ONNX has the operator."""
    levels = _levels(values.transpose(1, 2).flatten(0, 1), shapes)
    grids = (2 * points - 1).movedim(0, -1).flatten(0, 1).chunk(len(shapes), 2)
    samples = [
        F.grid_sample(level.permute(0, 3, 1, 2), grid, align_corners=False)
        for level, grid in zip(levels, grids, strict=True)
    ]
    sums = (torch.cat(samples, -1) * weights.flatten(0, 1)[:, None]).sum(-1)
    return sums.unflatten(0, weights.shape[:2]).flatten(1, 2).transpose(1, 2)


class _Layout(NamedTuple):
    """For each of a bag's L × K points, its level's place in the table."""

    sizes: Tensor  # [2, 1, 1, L × K] width and height
    line: Tensor  # [L × K] rows from a cell to the one below
    start: Tensor  # [L × K]


def _layout(shapes: Shapes, points: Tensor) -> _Layout:
    height, width = torch.tensor(shapes).T
    cells = (width + 2 * _BORDER) * (height + 2 * _BORDER)
    by_level = torch.stack([width, height, width + 2 * _BORDER, cells.cumsum(0) - cells]).int()
    by_point = by_level.repeat_interleave(points.shape[-1] // len(shapes), 1).to(points.device, non_blocking=True)
    return _Layout(by_point[:2, None, None].to(points.dtype), by_point[2], by_point[3])


def _levels(rows: Tensor, shapes: Shapes, border: int = 0) -> list[Tensor]:
    """Views [..., height, width, C] of rows [..., P, C]."""
    sizes = [(height + 2 * border, width + 2 * border) for height, width in shapes]
    parts = rows.split([height * width for height, width in sizes], -2)
    return [part.unflatten(-2, size) for part, size in zip(parts, sizes, strict=True)]


def _inside(level: Tensor, up: int = 0, left: int = 0) -> Tensor:
    return level[..., _BORDER - up : -_BORDER - up, _BORDER - left : -_BORDER - left, :]


def _tables(values: Tensor, shapes: Shapes, dtype: torch.dtype) -> Tensor:
    """[N, R, C]"""
    images, _, heads, channels = values.shape
    cells = sum((height + 2 * _BORDER) * (width + 2 * _BORDER) for height, width in shapes)
    tables = values.new_zeros(images, heads, cells, channels, dtype=dtype)
    for roomy, level in zip(_levels(tables, shapes, _BORDER), _levels(values.transpose(1, 2), shapes), strict=True):
        _inside(roomy).copy_(level)
    return tables.flatten(0, 1)


def _chunks(weights: Tensor) -> list[slice]:
    pairs = max(1, (_CHUNK_POINTS if weights.is_cpu else _CUDA_CHUNK_POINTS) // weights[0].numel())
    return [slice(first, first + pairs) for first in range(0, len(weights), pairs)]


def _locate(points: Tensor, layout: _Layout, table_rows: int) -> tuple[Tensor, Tensor]:
    """The rows [N, Q, 4, L × K] around each point, in the tables laid end to end, and how far the point lies
    from the first of them [2, N, Q, L × K]."""
    at = (points * layout.sizes).add_(_BORDER - 0.5).clamp_(min=0).clamp_(max=layout.sizes + _BORDER)
    x, y = at.nan_to_num(0).int()  # a diverged model's NaN goes into the sum, not into an index
    tables = table_rows * torch.arange(len(x), dtype=x.dtype, device=x.device).view(-1, 1, 1, 1)
    corners = torch.stack([layout.start + down * layout.line + right for down, right in _CORNERS])
    return y.mul_(layout.line).add_(x)[:, :, None] + (tables + corners), at.frac_()


def _corner_weights(fractions: Tensor, weights: Tensor, out: Tensor) -> Tensor:
    """Fills out [4, *weights.shape]."""
    x, y = fractions
    lower = weights * y
    upper = weights - lower
    torch.sub(upper, torch.mul(upper, x, out=out[1]), out=out[0])
    torch.sub(lower, torch.mul(lower, x, out=out[3]), out=out[2])
    return out


def _dots(table: Tensor, rows: Tensor, upstream: Tensor) -> Tensor:
    """Each of the rows [bags, 4 × L × K] of the table, times its bag's upstream gradient [bags, C]."""
    if torch.compiler.is_compiling():
        return (table[rows] * upstream[:, None]).sum(-1)
    # The same without copying the rows: the one part of embedding_bag's own backward pass that is quick.
    firsts = torch.arange(0, rows.numel(), rows.shape[1], dtype=rows.dtype, device=rows.device)
    bags = torch.arange(len(rows), dtype=rows.dtype, device=rows.device)[:, None].expand_as(rows).flatten()
    dots = torch.ops.aten._embedding_bag_per_sample_weights_backward(upstream, table, rows.flatten(), firsts, bags, 0)
    return dots.view(rows.shape)


@Compilable
def _point_gradients(
    table: Tensor, rows: Tensor, upstream: Tensor, fractions: Tensor, weights: Tensor, sizes: Tensor
) -> tuple[Tensor, Tensor]:
    """Those of the points [2, bags, L × K] and of their weights [bags, L × K]."""
    a, b, c, d = _dots(table, rows, upstream).view(len(rows), 4, -1).unbind(1)
    x, y = fractions
    upper, lower = a.lerp(b, x), c.lerp(d, x)
    return torch.stack([(b - a).lerp_(d - c, y), lower - upper]).mul_(weights).mul_(sizes), upper.lerp(lower, y)


def _add_value_gradients(
    out: Tensor, shapes: Shapes, table_rows: int, top_left: Tensor, upstream: Tensor, corner_weights: Tensor
) -> None:
    """These are weighted sums of rows too, once the points are sorted by the cell that they read. out: [N, P, C]"""
    cells, order = top_left.flatten().sort(stable=True)
    offsets = torch.searchsorted(cells, torch.arange(len(out) * table_rows, dtype=cells.dtype, device=cells.device))
    bags = order // top_left.shape[-1]
    for corner, weights in zip(_CORNERS, corner_weights.flatten(1), strict=True):
        by_cell = F.embedding_bag(
            bags, upstream, offsets, mode="sum", per_sample_weights=weights.index_select(0, order)
        )
        by_level = _levels(by_cell.unflatten(0, (len(out), -1)), shapes, _BORDER)
        for level, roomy in zip(_levels(out, shapes), by_level, strict=True):
            level += _inside(roomy, *corner)


class _Sample(torch.autograd.Function):
    """Keeps only its inputs for the backward pass, as the rows and their weights are several times as large."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, shapes: Shapes, points: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(values, points, weights)
        ctx.shapes, tables, layout = shapes, _tables(values, shapes, points.dtype), _layout(shapes, points)
        sums = values.new_empty(*weights.shape[:2], values.shape[3])
        for part in _chunks(weights):
            rows, fractions = _locate(points[:, part], layout, tables.shape[1])
            row_weights = tables.new_empty(rows.shape)
            _corner_weights(fractions, weights[part], row_weights.movedim(2, 0))
            rows, row_weights = (each.flatten(2).flatten(0, 1) for each in (rows, row_weights))
            bags = F.embedding_bag(rows, tables[part].flatten(0, 1), per_sample_weights=row_weights, mode="sum")
            sums[part] = bags.view_as(sums[part])
        return sums

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_sums: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        (values, points, weights), shapes = ctx.saved_tensors, ctx.shapes
        tables, layout = _tables(values, shapes, points.dtype), _layout(shapes, points)
        grad_points, grad_weights = points.new_empty(points.shape), weights.new_empty(weights.shape)
        grad_values = tables.new_zeros(len(tables), values.shape[1], values.shape[3])
        large = weights.is_cpu and weights.numel() >= _COMPILED_POINTS
        point_gradients = _point_gradients.compiled if large else _point_gradients
        for part in _chunks(weights):
            rows, fractions = _locate(points[:, part], layout, tables.shape[1])
            own, upstream = weights[part], grad_sums[part].to(tables).flatten(0, 1).contiguous()
            of_points, of_weights = point_gradients(
                *(tables[part].flatten(0, 1), rows.view(len(upstream), -1), upstream),
                *(fractions.flatten(1, 2), own.flatten(0, 1), layout.sizes[:, 0]),
            )
            grad_points[:, part], grad_weights[part] = of_points.view_as(fractions), of_weights.view_as(own)
            corner_weights = _corner_weights(fractions, own, own.new_empty(4, *own.shape))
            _add_value_gradients(grad_values[part], shapes, tables.shape[1], rows[:, :, 0], upstream, corner_weights)
        by_position = grad_values.unflatten(0, (len(values), -1)).transpose(1, 2)
        return torch.empty_like(values).copy_(by_position), None, grad_points, grad_weights
