"""What goes into a detector and what comes out.

Boxes are float `x1 y1 x2 y2` in pixels, 0-based and exclusive.
B images, G object slots an image, N detections.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from edet.errors import EdetError
from edet.evidential.special import student_t_bound
from edet.labels import UNKNOWN, UNKNOWN_NAME

INTERVAL_LEVEL = 0.9  # of the box intervals that are drawn, saved and scored


class _TensorFields:
    """Moves all the tensors of a dataclass together."""

    def _map(self: Any, change: Callable[[Tensor], Tensor]) -> Any:
        tensors = {key: change(value) for key, value in vars(self).items() if torch.is_tensor(value)}
        groups = {key: value._map(change) for key, value in vars(self).items() if isinstance(value, _TensorFields)}
        return replace(self, **tensors, **groups)

    def to(self, device: torch.device | str) -> Self:
        # A copy to the CPU has to block, or the host would read it before it arrives.
        non_blocking = torch.device(device).type == "cuda"
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))


class Totals(NamedTuple):
    """Counts over the global batch, which a loss can use without asking the other ranks or the device."""

    images: int
    objects: int
    most_objects: int  # in one image

    @classmethod
    def of(cls, objects_per_image: list[int]) -> "Totals":
        return cls(len(objects_per_image), sum(objects_per_image), max(objects_per_image))


@dataclass(frozen=True)
class Batch(_TensorFields):
    images: Tensor  # uint8 [B, 3, H, W], padded at the right and bottom
    sizes: Tensor  # [B, 2] height and width before padding
    boxes: Tensor  # [B, G, 4]
    labels: Tensor  # [B, G]
    mask: Tensor  # bool [B, G], true where the slot holds an object; those come first
    seeds: Tensor  # int64 [B], the source of all of a loss's random choices for that image
    totals: Totals
    padded: bool  # whether any image is smaller than H × W
    views: tuple[str, ...]  # [B] names that are equal only where the pixels are; empty if not known

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: slice) -> Self:
        """Some of the images, as a part of the same global batch."""
        return replace(self._map(lambda tensor: tensor[rows]), views=self.views[rows])

    def pin_memory(self) -> Self:
        """Called by the DataLoader."""
        return self._map(Tensor.pin_memory)


@dataclass(frozen=True)
class BoxSpread(_TensorFields):
    """How sure a model is of each box's centre and size. Every field is [N, 4], for `cx cy w h`."""

    aleatoric: Tensor  # variances, in pixels²
    epistemic: Tensor
    scale: Tensor  # of the Student-t that the true value follows, in pixels
    degrees_of_freedom: Tensor

    def scaled(self, factors: Tensor) -> "BoxSpread":
        """In other units."""
        variances = self.aleatoric * factors**2, self.epistemic * factors**2
        return BoxSpread(*variances, self.scale * factors, self.degrees_of_freedom)

    def edge_reach(self, level: float) -> Tensor:
        """[N, 4]: how far `x1 y1 x2 y2` may each be off, if all four are to hold with probability `level`.

        Each edge gets a quarter of the misses. It is a centre ± half a size, whose reaches add in quadrature.
        """
        if not 0 < level < 1:
            raise EdetError(f"A level is a probability strictly between 0 and 1, such as 0.9, not {level}.")
        centre, size = (self.scale * student_t_bound(self.degrees_of_freedom, 1 - (1 - level) / 4)).chunk(2, -1)
        return torch.hypot(centre, size / 2).tile(2)


@dataclass(frozen=True)
class Detections(_TensorFields):
    """One image's detections, by falling score. Index it like a tensor: `found[found.scores > 0.5]`."""

    boxes: Tensor  # [N, 4]
    scores: Tensor  # [N] in [0, 1]
    labels: Tensor  # [N] indices into `classes`, or -1 for unknown
    uncertainty: Tensor  # [N] the papers' u
    aleatoric: Tensor  # [N] of the class; docs/evaluation.md defines this and the next for each head
    epistemic: Tensor  # [N]
    classes: tuple[str, ...]
    box_spread: BoxSpread | None = None  # only from a NIG box head

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Tensor | slice | int | list[int]) -> Self:
        rows = torch.arange(len(self), device=self.scores.device)[index].reshape(-1)  # one index keeps its row
        return self._map(lambda tensor: tensor[rows])

    def unbind(self) -> list[Self]:
        """Splits fields that have a leading dimension of images."""
        return [self._map(itemgetter(image)) for image in range(len(self))]

    def scaled(self, factors: Tensor) -> Self:
        """With `x1 y1 x2 y2` multiplied by factors [4]."""
        return replace(self, boxes=self.boxes * factors, box_spread=self.box_spread and self.box_spread.scaled(factors))

    @property
    def unknown(self) -> Tensor:
        """bool [N]"""
        return self.labels == UNKNOWN

    @property
    def names(self) -> list[str]:
        return [UNKNOWN_NAME if label == UNKNOWN else self.classes[label] for label in self.labels.tolist()]

    @property
    def box_aleatoric(self) -> Tensor | None:
        """[N, 4] variances of `cx cy w h` in pixels², or None if the model gives no box uncertainty."""
        return None if self.box_spread is None else self.box_spread.aleatoric

    @property
    def box_epistemic(self) -> Tensor | None:
        return None if self.box_spread is None else self.box_spread.epistemic

    def box_interval(self, level: float = INTERVAL_LEVEL) -> tuple[Tensor, Tensor]:
        """low and high [N, 4]: all four edges lie between them with probability `level`."""
        if self.box_spread is None:
            raise EdetError("This model gives no box intervals. They need a DETR with model.box_head.name=nig.")
        reach = self.box_spread.edge_reach(level)
        return self.boxes - reach, self.boxes + reach

    def as_dicts(self) -> list[dict[str, Any]]:
        """One JSON-ready object per detection."""
        columns = {
            "box": self.boxes.tolist(),
            "score": self.scores.tolist(),
            "label": self.labels.tolist(),
            "name": self.names,
            "unknown": self.unknown.tolist(),
            "uncertainty": self.uncertainty.tolist(),
            "aleatoric": self.aleatoric.tolist(),
            "epistemic": self.epistemic.tolist(),
        }
        if self.box_spread is not None:
            bounds = zip(*(bound.tolist() for bound in self.box_interval()), strict=True)
            columns |= {
                "box_aleatoric": self.box_spread.aleatoric.tolist(),
                "box_epistemic": self.box_spread.epistemic.tolist(),
                "box_interval": [{"level": INTERVAL_LEVEL, "low": low, "high": high} for low, high in bounds],
            }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
