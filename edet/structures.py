"""What goes into a detector and what comes out.

Boxes are float `x1 y1 x2 y2` in pixels, 0-based and exclusive.
B images, G object slots an image, N detections.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from edet.errors import EdetError
from edet.evidential.special import student_t_bound
from edet.labels import UNKNOWN, UNKNOWN_NAME
from edet.metrics.boxes import Results
from edet.ops.boxes import take

INTERVAL_LEVEL = 0.9  # of the box intervals that are drawn, saved and scored


def checked_level(level: float) -> float:
    if not 0 < level < 1:
        raise EdetError(f"A level is a probability strictly between 0 and 1, such as 0.9, not {level}.")
    return level


def edge_level(level: float) -> float:
    """What each edge needs if a box is to hold with probability `level`: a quarter of the misses."""
    return 1 - (1 - checked_level(level)) / 4


class _TensorFields:
    """Moves all the tensors of a dataclass together."""

    def _map(self: Any, change: Callable[[Tensor], Tensor]) -> Any:
        tensors = {key: change(value) for key, value in vars(self).items() if torch.is_tensor(value)}
        groups = {key: value._map(change) for key, value in vars(self).items() if isinstance(value, _TensorFields)}
        return replace(self, **tensors, **groups)

    def take(self, index: Tensor) -> Self:
        """Each image's chosen rows, for fields [B, N, ...] and index [B, M]."""
        return self._map(lambda tensor: take(tensor, index))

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
    def of(cls, objects_per_image: list[int]) -> Totals:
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

    def scaled(self, factors: Tensor) -> BoxSpread:
        """In other units."""
        variances = self.aleatoric * factors**2, self.epistemic * factors**2
        return BoxSpread(*variances, self.scale * factors, self.degrees_of_freedom)

    def edge_scale(self, multiples: Tensor | float = 1.0) -> Tensor:
        """[N, 4] for `x1 y1 x2 y2`. An edge is a centre ± half a size, whose scales add in quadrature."""
        centre, size = (self.scale * multiples).chunk(2, -1)
        edges = (centre**2 + size**2 / 4).sqrt()
        return torch.cat([edges, edges], -1)

    def edge_reach(self, level: float) -> Tensor:
        return self.edge_scale(student_t_bound(self.degrees_of_freedom, edge_level(level)))


@dataclass(frozen=True)
class ConformalBox(_TensorFields):
    """Intervals as wide as held-out objects needed."""

    units: Tensor  # [N, 4] for `x1 y1 x2 y2`, in pixels
    errors: tuple[float, ...] = field(repr=False)  # rising: each of those objects' worst edge, in its own units

    def edge_reach(self, level: float) -> Tensor:
        count = len(self.errors)
        rank = math.ceil((count + 1) * checked_level(level) - 1e-9)
        if rank > count:
            raise EdetError(
                f"The run was calibrated on {count} objects, which back no level above {count / (count + 1):.4f}. "
                f"For {level}, calibrate on more."
            )
        return self.units * self.errors[max(rank, 1) - 1]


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
    box_conformal: ConformalBox | None = None  # only from a calibrated run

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
        spread, conformal = self.box_spread, self.box_conformal
        return replace(
            self,
            boxes=self.boxes * factors,
            box_spread=spread and spread.scaled(factors),
            box_conformal=conformal and replace(conformal, units=conformal.units * factors),
        )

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

    @property
    def has_intervals(self) -> bool:
        return self.box_conformal is not None or self.box_spread is not None

    def edge_reach(self, level: float = INTERVAL_LEVEL) -> Tensor:
        """[N, 4]: how far `x1 y1 x2 y2` may each be off, if all four are to hold with probability `level`."""
        if (source := self.box_conformal or self.box_spread) is None:
            raise EdetError(
                "This model gives no box intervals. Run `edet calibrate`, or train with model.box_head.name=nig."
            )
        return source.edge_reach(level)

    def box_interval(self, level: float = INTERVAL_LEVEL) -> tuple[Tensor, Tensor]:
        """low and high [N, 4]: all four edges lie between them with probability `level`."""
        reach = self.edge_reach(level)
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
            columns["box_aleatoric"] = self.box_spread.aleatoric.tolist()
            columns["box_epistemic"] = self.box_spread.epistemic.tolist()
        if self.has_intervals:
            bounds = zip(*(bound.tolist() for bound in self.box_interval()), strict=True)
            columns["box_interval"] = [{"level": INTERVAL_LEVEL, "low": low, "high": high} for low, high in bounds]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def joined[Fields: _TensorFields](parts: list[Fields]) -> Fields:
    """Several images' rows, end to end."""
    first = parts[0]
    columns = {key: [getattr(part, key) for part in parts] for key in vars(first)}
    tensors = {key: torch.cat(values) for key, values in columns.items() if torch.is_tensor(values[0])}
    groups = {key: joined(values) for key, values in columns.items() if isinstance(values[0], _TensorFields)}
    return replace(first, **tensors, **groups)  # type: ignore[type-var]


def as_results(detections: list[Detections]) -> Results:
    """Several images' detections as the flat arrays that metrics take."""
    found = joined(detections)
    return Results(
        images=np.repeat(np.arange(len(detections)), list(map(len, detections))),
        labels=found.labels.numpy(),
        boxes=found.boxes.double().numpy(),
        scores=found.scores.double().numpy(),
        reach=found.edge_reach().numpy() if found.has_intervals else None,
    )
