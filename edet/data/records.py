"""The one form that every reader gives."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from edet.errors import EdetError
from edet.files import require_distinct
from edet.labels import UNKNOWN, UNKNOWN_NAME, find_class

log = logging.getLogger(__name__)

_MOST_BOXES = 8192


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
    copy_of: str = ""  # names the photograph, if other sets hold it too: fogged, corrupted or labelled anew

    def __post_init__(self) -> None:
        if len(self.boxes) > _MOST_BOXES:
            raise EdetError(
                f"{self.origin}: {len(self.boxes):,} boxes, and an image may have {_MOST_BOXES:,}. Cut it into tiles."
            )

    @classmethod
    def of(
        cls,
        image_id: str,
        image: Path | Callable[[], Image.Image],
        size: Sequence[int],
        boxes: ArrayLike,
        labels: ArrayLike,
        origin: str,
        crowd: ArrayLike = False,
        areas: ArrayLike | None = None,
    ) -> Self:
        """From plain lists. `size` is the width and height."""
        numbers = np.array(labels, dtype=np.int64)
        corners, none = np.array(boxes, dtype=np.float64).reshape(len(numbers), 4), np.zeros(len(numbers), dtype=bool)
        sizes = None if areas is None else np.array(areas, dtype=np.float64)
        crowds = none | np.array(crowd, dtype=bool)
        return cls(image_id, image, int(size[0]), int(size[1]), corners, numbers, none, crowds, origin, sizes)

    @property
    def scene(self) -> str:
        return self.copy_of or self.origin

    @property
    def file(self) -> Path | None:
        """The image's file, or the one that its function says it draws from."""
        return self.image if isinstance(self.image, Path) else getattr(self.image, "file", None)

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

    @classmethod
    def of_coco(cls, name: str, classes: tuple[str, ...], records: list[Record], first_category: int) -> Self:
        """With COCO's metrics and result format, for labels that bring no ids of their own."""
        image_ids = tuple(record.id for record in records)
        require_distinct(image_ids, "image", name)
        category_ids = tuple(range(first_category, first_category + len(classes)))
        return cls(name, classes, records, benchmark="coco", category_ids=category_ids, image_ids=image_ids)

    @property
    def known_classes(self) -> tuple[str, ...]:
        """All but one that is itself named unknown."""
        return tuple(name for name in self.classes if name.casefold() != UNKNOWN_NAME)

    def absent_images(self) -> list[Path]:
        return [file for record in self.records if (file := record.file) and not file.is_file()]

    def labels_among(self, classes: tuple[str, ...]) -> np.ndarray:
        """bool [classes]: which of them it has labels for. A detection of any other can be neither right nor wrong."""
        return relabelling(classes, self.classes)[:-1] != UNKNOWN

    def with_classes(self, classes: tuple[str, ...]) -> Self:
        """Relabels by name. Objects of any class outside `classes` become unknown."""
        table = relabelling(self.classes, classes)
        records = [replace(record, labels=table[record.labels]) for record in self.records]
        return replace(self, classes=classes, records=records, category_ids=())


def coco_scored(name: str, classes: tuple[str, ...], records: list[Record]) -> Split:
    """A published set that takes COCO's metrics and result format, with its classes' ids counting from 1.

    Users cannot mend such labels, so boxes are clipped to their image, and those left with no area are dropped.
    """
    if not records:
        raise EdetError(f"The labels of {name} list no images.")
    sound = list(map(_inside_image, records))
    if dropped := [old.origin for old, new in zip(records, sound, strict=True) if len(old.boxes) > len(new.boxes)]:
        log.warning("%s: boxes with no area are left out of %d images, such as in %s", name, len(dropped), dropped[0])
    return Split.of_coco(name, classes, sound, first_category=1)


def _inside_image(record: Record) -> Record:
    boxes = record.boxes.clip(0, (record.width, record.height) * 2)
    sides = boxes[:, 2:] - boxes[:, :2]
    columns = {"boxes": boxes, "areas": sides.prod(1) if record.areas is None else record.areas}
    columns |= {key: getattr(record, key) for key in ("labels", "difficult", "crowd")}
    return replace(record, **{key: column[(sides > 0).all(1)] for key, column in columns.items()})


def merged_classes(splits: Sequence[Split]) -> tuple[str, ...]:
    """The first split's, and then those that the others add."""
    classes = splits[0].classes
    for split in splits[1:]:
        classes += tuple(name for name in split.classes if find_class(name, classes) == UNKNOWN)
    return classes


def relabelling(old: tuple[str, ...], new: tuple[str, ...]) -> np.ndarray:
    """Index it with labels among `old` for those among `new`, by name. Its last entry keeps −1 unknown."""
    return np.array([*(find_class(name, new) for name in old), UNKNOWN])
