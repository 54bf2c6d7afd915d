"""The one form that every reader gives."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from PIL import Image

from edet.labels import UNKNOWN, UNKNOWN_NAME, find_class


@dataclass(frozen=True)
class Record:
    id: str
    image: Path | Callable[[], Image.Image]  # a file, or a function that draws the image
    width: int  # this and the height are 0 until the image is checked, if the labels do not give them
    height: int
    boxes: np.ndarray  # float64 [G, 4]
    labels: np.ndarray  # int64 [G] into the split's classes; -1 is unknown
    difficult: np.ndarray  # bool [G]: trained on, but neither a hit nor a miss when scoring
    crowd: np.ndarray  # bool [G]: like difficult, and not trained on either
    origin: str  # where the labels came from; unlike the id, it tells images apart across data sets
    areas: np.ndarray | None = None  # [G] COCO's mask areas, which decide what is small, medium and large
    kitti_rows: np.ndarray | None = None  # [M, 7] type, truncation, occlusion and box of every line of a KITTI label

    @property
    def trainable(self) -> np.ndarray:
        """bool [G]: the objects that training sees."""
        return (self.labels != UNKNOWN) & ~self.crowd


@dataclass(frozen=True)
class Split:
    name: str
    classes: tuple[str, ...]
    records: list[Record]
    eleven_point: bool = False  # VOC2007 averages precision at 11 recalls; all others at every one
    benchmark: Literal["voc", "coco", "kitti"] = "voc"  # whose metrics and result format it has
    category_ids: tuple[Any, ...] = ()  # what a COCO file calls each of its classes, and each of its images
    image_ids: tuple[Any, ...] = ()

    @property
    def known_classes(self) -> tuple[str, ...]:
        """All but one that is itself named unknown."""
        return tuple(name for name in self.classes if name.casefold() != UNKNOWN_NAME)

    def absent_images(self) -> list[Path]:
        images = [record.image for record in self.records]
        return [image for image in images if isinstance(image, Path) and not image.is_file()]

    def with_classes(self, classes: tuple[str, ...]) -> Self:
        """Relabels by name. Objects of any class outside `classes` become unknown."""
        table = relabelling(self.classes, classes)
        records = [replace(record, labels=table[record.labels]) for record in self.records]
        return replace(self, classes=classes, records=records, category_ids=())


def relabelling(old: tuple[str, ...], new: tuple[str, ...]) -> np.ndarray:
    """Index it with labels among `old` for those among `new`, by name. Its last entry keeps −1 unknown."""
    return np.array([*(find_class(name, new) for name in old), UNKNOWN])
