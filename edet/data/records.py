"""The one form that every reader gives."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from edet.structures import UNKNOWN

# COCO's names for six of VOC's classes.
_SYNONYMS = {
    "airplane": "aeroplane",
    "couch": "sofa",
    "dining table": "diningtable",
    "motorcycle": "motorbike",
    "potted plant": "pottedplant",
    "tv": "tvmonitor",
}


@dataclass(frozen=True)
class Record:
    id: str
    image: Path | Callable[[], Image.Image]  # a file, or a function that draws the image
    width: int
    height: int
    boxes: np.ndarray  # float64 [G, 4]
    labels: np.ndarray  # int64 [G] into the split's classes; -1 is unknown
    difficult: np.ndarray  # bool [G]: trained on, but neither a hit nor a miss when scoring
    crowd: np.ndarray  # bool [G]: like difficult, and not trained on either
    origin: str  # where the labels came from; unlike the id, it tells images apart across data sets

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

    def absent_images(self) -> list[Path]:
        images = [record.image for record in self.records]
        return [image for image in images if isinstance(image, Path) and not image.is_file()]

    def with_classes(self, classes: tuple[str, ...]) -> Self:
        """Relabels by name. Objects of any class outside `classes` become unknown."""
        table = np.array([*(find_class(name, classes) for name in self.classes), UNKNOWN])
        records = [replace(record, labels=table[record.labels]) for record in self.records]
        return replace(self, classes=classes, records=records)


def find_class(name: str, classes: tuple[str, ...]) -> int:
    """The index of `name` among `classes`, whatever its letter case, or -1."""

    def canonical(text: str) -> str:
        folded = text.strip().casefold()
        return _SYNONYMS.get(folded, folded)

    if name in classes:
        return classes.index(name)
    return next((index for index, other in enumerate(classes) if canonical(other) == canonical(name)), UNKNOWN)
