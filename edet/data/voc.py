"""PASCAL VOC's layout and XML labels."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from edet.data.records import Record, Split
from edet.errors import EdetError, suggest
from edet.files import read_lines, require_distinct, require_size
from edet.labels import UNKNOWN, find_class

CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable"),
    *("dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)


def read_ids(path: Path) -> list[str]:
    """An id list, one a line. Ids stay strings: `000009` and `000000000009` are different images."""
    if not (ids := read_lines(path)):
        raise EdetError(f"{path} lists no images.")
    require_distinct(ids, "image", path)
    return ids


def read_split(name: str, folder: Path, id_list: Path, eleven_point: bool) -> Split:
    return Split(name, CLASSES, [read_record(folder, image_id) for image_id in read_ids(id_list)], eleven_point)


def files_of(folder: Path, image_id: str) -> tuple[Path, Path]:
    """The label file and the image."""
    return folder / "Annotations" / f"{image_id}.xml", folder / "JPEGImages" / f"{image_id}.jpg"


def read_record(folder: Path, image_id: str) -> Record:
    record, names = read_labels(*files_of(folder, image_id), image_id)
    for row, name in enumerate(names):
        record.labels[row] = find_class(name, CLASSES)
        if record.labels[row] == UNKNOWN:
            raise EdetError(
                f"{record.origin} is not a valid VOC label file: '{name}' is not a VOC class. {suggest(name, CLASSES)}"
            )
    return record


def read_labels(path: Path, image: Path, image_id: str) -> tuple[Record, tuple[str, ...]]:
    """With its objects' class names, for the caller to turn into labels."""
    require_size(path)
    try:
        root = ElementTree.parse(path).getroot()
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag}>, not <annotation>")
        objects = root.findall("object")  # direct children only, here and below: a <part> is not an object
        if not objects and any(element.tag.lower() == "bndbox" for element in root.iter()):
            raise ValueError("its boxes must each lie in an <object>, directly inside <annotation>")
        names = tuple(item.findtext("name", "").strip() for item in objects)
        if "" in names:
            raise ValueError("an object has no <name>")
        corners = [[_number(item, f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax")] for item in objects]
        return Record(
            id=image_id,
            image=image,
            width=int(float(root.findtext("size/width") or 0)),
            height=int(float(root.findtext("size/height") or 0)),
            boxes=np.array(corners).reshape(-1, 4) - (1, 1, 0, 0),  # VOC counts from 1, and inclusively
            labels=np.full(len(objects), UNKNOWN),
            difficult=np.array([_is_difficult(item) for item in objects], dtype=bool),
            crowd=np.zeros(len(objects), dtype=bool),
            origin=str(path),
        ), names
    except (ElementTree.ParseError, LookupError, OverflowError, ValueError) as error:
        raise EdetError(f"{path} is not a valid VOC label file: {error}") from error


def _number(element: ElementTree.Element, tag: str) -> float:
    text = element.findtext(tag)
    if text is None:
        raise ValueError(f"<{tag}> is missing")
    return float(text)


def _is_difficult(item: ElementTree.Element) -> bool:
    text = item.findtext("difficult", "").strip().lower()
    return text == "true" if text in ("", "true", "false") else bool(int(text))
