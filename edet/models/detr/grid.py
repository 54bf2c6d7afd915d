"""Where each position of the flattened feature maps lies in its image, and sine encodings of that."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from edet.structures import Batch

_TEMPERATURE = 10_000
_SMALLEST_PRIOR, _PRIOR_MARGIN = 0.05, 0.01


@dataclass(frozen=True)
class Grid:
    shapes: tuple[tuple[int, int], ...]  # each level's height and width
    extents: Tensor  # [B, levels, 2] columns and rows that are not padding
    padded: bool

    @classmethod
    def of(cls, batch: Batch, strides: tuple[int, ...], masked: bool = True) -> Grid:
        """Without `masked`, padding counts as part of the image."""
        canvas, device = batch.images.shape[2:], batch.images.device
        shapes = tuple(((canvas[0] + stride - 1) // stride, (canvas[1] + stride - 1) // stride) for stride in strides)

        def extent(cells: int, axis: int) -> Tensor:
            first_pixels = (
                torch.arange(cells, device=device) * torch.full((), canvas[axis] / cells, device=device)
            ).floor()
            return ((first_pixels < batch.sizes[:, axis, None]) | (not masked)).sum(1)

        extents = [torch.stack([extent(width, 1), extent(height, 0)], -1) for height, width in shapes]
        return cls(shapes, torch.stack(extents, 1).float(), masked and batch.padded)

    @cached_property
    def _places(self) -> Tensor:
        """[P, 3]: each position's column, row and level."""
        places = [
            torch.cartesian_prod(torch.tensor([level]), torch.arange(height), torch.arange(width)).flip(1)
            for level, (height, width) in enumerate(self.shapes)
        ]
        return torch.cat(places).to(self.extents.device, non_blocking=True)

    @property
    def cells(self) -> Tensor:
        """[P, 2]: column and row."""
        return self._places[:, :2]

    @property
    def levels(self) -> Tensor:
        """[P]"""
        return self._places[:, 2]

    @cached_property
    def level_sizes(self) -> Tensor:
        """[levels, 2]: width and height."""
        return torch.tensor(self.shapes).flip(1).float().to(self.extents.device, non_blocking=True)

    @cached_property
    def _own_extents(self) -> Tensor:
        """[B, P, 2], or [1, P, 2] if no image is padded: all then share what follows from it."""
        return (self.extents if self.padded else self.extents[:1])[:, self.levels]

    @cached_property
    def inside(self) -> Tensor | None:
        """bool [B, P]: the positions that are not padding, or None if all are."""
        return (self.cells < self._own_extents).all(-1) if self.padded else None

    @cached_property
    def centres(self) -> Tensor:
        """[B or 1, P, 2] as fractions of the image."""
        return (self.cells + 0.5) / self._own_extents

    def on_levels(self, references: Tensor) -> Tensor:
        """Points or boxes [B or 1, Q, 2 or 4] as fractions of each padded level: [2 or 4, B, Q, levels]."""
        shares = (self.extents / self.level_sizes).movedim(-1, 0).repeat(references.shape[-1] // 2, 1, 1)
        return references.movedim(-1, 0).contiguous()[..., None] * shares[:, :, None]

    def encoding(self, width: int, offset: float) -> Tensor:
        """[B or 1, P, width]: the row's sines, then the column's. `offset` is the point within a cell."""
        return sine_encoding(((self.cells + offset) / self._own_extents).flip(-1), width // 2)

    def priors(self) -> tuple[Tensor, Tensor]:
        """A box around each position, as logits [B or 1, P, 4], and which of them may be used [B or 1, P, 1]."""
        sides = (_SMALLEST_PRIOR * 2.0 ** self.levels.float())[:, None].expand_as(self.centres)
        boxes = torch.cat([self.centres, sides], -1)
        usable = ((boxes > _PRIOR_MARGIN) & (boxes < 1 - _PRIOR_MARGIN)).all(-1, keepdim=True)
        # As in the published models, an unusable prior gives a box of ones whatever is added to it.
        return torch.where(usable, boxes.logit(_PRIOR_MARGIN), 1e4), usable


def frequencies(count: int, device: torch.device) -> Tensor:
    return _TEMPERATURE ** -(torch.arange(count, device=device) / count)


def sine_encoding(fractions: Tensor, width: int) -> Tensor:
    """[..., N] to [..., N × width], with sines and cosines interleaved."""
    angles = 2 * math.pi * fractions[..., None] * frequencies(width // 2, fractions.device)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-3)


def flatten(maps: list[Tensor]) -> Tensor:
    """One [B, D, H, W] a level to [B, P, D]."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], 1)
