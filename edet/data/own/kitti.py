"""A folder of images with labels in KITTI's text format, of any classes."""

from pathlib import Path

from edet.data.kitti import LABEL_COLUMNS
from edet.data.own.folders import classes_among, image_id, pair_with_images, parts_in, scored_as_coco
from edet.data.own.parts import Parts
from edet.data.records import Record, Split, relabelling
from edet.errors import EdetError
from edet.files import files_in, parse_lines

Line = tuple[str, list[float]]


def read(name: str, root: Path) -> tuple[Split, Parts]:
    # Calibration files and id lists are text too.
    labels = [
        path
        for path in files_in(root, {".txt"})
        if any(folder.lower().startswith("label") for folder in path.relative_to(root).parent.parts)
    ]
    images = pair_with_images(root, labels)
    if not images:
        raise EdetError(f"{root} is not a KITTI folder: it has no label_2/ or labels/ with .txt files.")
    objects = {label: [line for line in parse_lines(label, _line) if line[0].lower() != "dontcare"] for label in images}
    classes = classes_among(kind for lines in objects.values() for kind, _ in lines)
    records = []
    for label, image in images.items():
        numbers = relabelling(tuple(kind for kind, _ in objects[label]), classes)[:-1]
        boxes = [box for _, box in objects[label]]
        records.append(Record.of(image_id(image, root), image, (0, 0), boxes, numbers, str(label)))
    return scored_as_coco(name, classes, records), parts_in(root, images.values())


def _line(words: list[str]) -> Line:
    if len(words) not in (LABEL_COLUMNS, LABEL_COLUMNS + 1):  # CVAT adds a score
        raise ValueError(f"a KITTI label has {LABEL_COLUMNS} columns, not {len(words)}")
    if not words[1].lstrip("-").replace(".", "").isdigit():
        raise ValueError(f"a KITTI class has no space in its name, but this line starts '{words[0]} {words[1]}'")
    return words[0], [float(word) for word in words[4:8]]
