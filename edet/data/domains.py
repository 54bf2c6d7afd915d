"""Class mappings for tests across data sets: `NAME:SPLIT@VIEW` is a split under another set's classes."""

from dataclasses import replace

import numpy as np

from edet.data.records import Split
from edet.errors import EdetError
from edet.labels import UNKNOWN, find_class

_PEOPLE = ("person", "pedestrian")
# Each view's classes, with the names that other sets have for them. KITTI's Cyclist, one box around a rider and
# a bicycle, has no counterpart.
VIEWS: dict[str, dict[str, tuple[str, ...]]] = {
    "cityscapes": {
        "person": _PEOPLE,
        **{name: (name,) for name in ("rider", "car", "truck", "bus", "train", "motorcycle", "bicycle")},
    },
    "kitti": {"Car": ("car",), "Pedestrian": _PEOPLE},
    "cars": {"car": ("car",)},
}


def in_view(split: Split, view: str) -> Split:
    """Objects of any other class become unknown. A class that the split does not label is left out."""
    if split.benchmark != "coco":
        raise EdetError(
            f"{split.name}: @{view} is for sets that are scored as COCO is, and this one has its own rules."
        )
    table, classes, category_ids = np.full(len(split.classes) + 1, UNKNOWN), list[str](), []
    for name, others in VIEWS[view].items():
        if found := [label for other in others if (label := find_class(other, split.classes)) != UNKNOWN]:
            table[found] = len(classes)
            classes.append(name)
            category_ids.append(split.category_ids[found[0]])
    if not classes:
        raise EdetError(f"{split.name} has none of the classes {', '.join(VIEWS[view])}.")
    records = [replace(record, labels=table[record.labels]) for record in split.records]
    return replace(split, classes=tuple(classes), records=records, category_ids=tuple(category_ids))
