"""Resizing, flipping and padding."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from edet.ops.boxes import has_area
from edet.settings import Fraction, Settings
from edet.structures import Batch, Totals

Size = tuple[int, int]  # height, width

_FEWEST_SLOTS = 4


class InputConfig(Settings):
    train_short_sides: tuple[PositiveInt, ...] = Field(default=tuple(range(480, 801, 32)), min_length=1)
    test_short_side: PositiveInt = 800
    max_long_side: PositiveInt = 1333
    aspect_ratio: PositiveFloat | None = None  # width over height, to stretch every image to
    round_down: bool = False  # the long side, as the published DETRs were evaluated
    flip: Fraction = 0.5
    bucket: PositiveInt = 160  # batches are padded to multiples of this

    @property
    def long_side_nudge(self) -> float:
        """What is added to the long side before it is cut to a whole number."""
        return 1e-6 if self.round_down else 0.5

    def resized(self, height: int, width: int, short_side: int) -> Size:
        shape = (height, width) if self.aspect_ratio is None else (1, self.aspect_ratio)
        scale = min(short_side / min(shape), self.max_long_side / max(shape))
        nudges = [self.long_side_nudge if side > min(shape) else 0.5 for side in shape]
        return max(1, int(shape[0] * scale + nudges[0])), max(1, int(shape[1] * scale + nudges[1]))

    def canvas(self, sizes: list[Size]) -> Size:
        """The smallest bucket that holds all of `sizes`."""
        height, width = (self.bucket * math.ceil(max(sides) / self.bucket) for sides in zip(*sizes, strict=True))
        return height, width


@dataclass(frozen=True)
class Sample:
    pixels: Tensor  # uint8 [H, W, 3]
    boxes: Tensor  # [G, 4]
    labels: Tensor  # [G]
    seed: int
    view: str = ""  # see `Batch.views`

    @property
    def size(self) -> Size:
        return self.pixels.shape[0], self.pixels.shape[1]


def make_sample(
    image: Image.Image,
    size: Size,
    boxes: np.ndarray | None = None,
    labels: np.ndarray | None = None,
    flip: bool = False,
    seed: int = 0,
) -> Sample:
    """Resizes and flips an image with its boxes [G, 4], dropping those left with no area."""
    height, width = size
    scaled = np.zeros((0, 4)) if boxes is None else boxes * ((width / image.width, height / image.height) * 2)
    scaled = scaled.clip(0, (width, height) * 2)
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    if flip:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        scaled[:, [0, 2]] = width - scaled[:, [2, 0]]
    corners = torch.tensor(scaled, dtype=torch.float32)
    kept = has_area(corners)
    indices = torch.tensor([] if labels is None else labels, dtype=torch.long)
    return Sample(torch.from_numpy(np.array(image)), corners[kept], indices[kept], seed)


def object_slots(most_objects: int) -> int:
    """G grows in powers of two, so that shapes are few and no box is dropped."""
    return max(_FEWEST_SLOTS, 1 << (most_objects - 1).bit_length())


def collate(samples: list[Sample], canvas: Size, slots: int = _FEWEST_SLOTS, totals: Totals | None = None) -> Batch:
    """Without `totals`, the samples are the whole global batch."""
    images = torch.zeros(len(samples), *canvas, 3, dtype=torch.uint8)
    boxes = torch.zeros(len(samples), slots, 4)
    labels = torch.zeros(len(samples), slots, dtype=torch.long)
    for row, sample in enumerate(samples):
        images[row, : sample.size[0], : sample.size[1]] = sample.pixels
        boxes[row, : len(sample.boxes)] = sample.boxes
        labels[row, : len(sample.boxes)] = sample.labels
    return Batch(
        images=images.permute(0, 3, 1, 2),
        sizes=torch.tensor([sample.size for sample in samples]),
        boxes=boxes,
        labels=labels,
        mask=has_area(boxes),
        seeds=torch.tensor([sample.seed for sample in samples]),
        totals=totals or Totals.of([len(sample.boxes) for sample in samples]),
        padded=any(sample.size != canvas for sample in samples),
        views=tuple(sample.view for sample in samples),
    )
