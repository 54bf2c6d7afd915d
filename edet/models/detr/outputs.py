"""What passes between a detector, its heads and the matcher."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from edet.ops.boxes import to_centres
from edet.structures import Batch


@dataclass(frozen=True)
class Outputs:
    """Every layer's predictions for a set of queries."""

    logits: Tensor  # [L, B, Q, C], as the class head lays them out
    boxes: Tensor  # [L, B, Q, 4]
    spreads: Tensor  # [L, B, Q, S], what the box head says besides the box; S may be 0

    @classmethod
    def stack(cls, layers: list[tuple[Tensor, Tensor, Tensor]]) -> Self:
        """Each layer's spread is a correction to the layer before's, which it does not train."""
        logits, boxes, changes = (torch.stack(parts) for parts in zip(*layers, strict=True))
        return cls(logits, boxes, changes + (changes.cumsum(0) - changes).detach())

    def queries(self, chosen: slice) -> Self:
        return type(self)(self.logits[:, :, chosen], self.boxes[:, :, chosen], self.spreads[:, :, chosen])


@dataclass(frozen=True)
class Targets:
    boxes: Tensor  # [B, G, 4]
    labels: Tensor  # [B, G]
    mask: Tensor  # bool [B, G]; objects come first

    @classmethod
    def of(cls, batch: Batch, frames: Tensor) -> Self:
        """frames [B, 4]: the width, height, width and height that boxes are fractions of."""
        return cls(to_centres(batch.boxes / frames[:, None]), batch.labels, batch.mask)


@dataclass(frozen=True)
class Assignment:
    """What each query of each layer should say."""

    present: Tensor  # bool [L, B, Q, K]: true at the class of the query's object, if it has one
    iou: Tensor  # [L, B, Q, 1] of its box with that object, without gradient
    counted: Tensor  # bool [Q]: false for slots that only fill up a fixed shape
    objects: int  # in the global batch
    queries: int  # counted ones, in the global batch
    share: float  # of the global batch's images that are here
    boxes: Tensor  # [L, B, Q, 4], without gradient: these and the targets are for a head that matches in its own way
    targets: Targets

    def per_object(self, losses: Tensor) -> Tensor:
        """The sum of losses [L, B, Q, K] over the number of objects."""
        return (losses.sum(-1) * self.counted).sum() / max(1, self.objects)
