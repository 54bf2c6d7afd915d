"""BDD100K (Yu et al. 2020), from its 2020 labels or its 2018 ones, with Cityscapes' names for their common classes."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from edet.data.records import Record, Split, coco_scored
from edet.errors import suggest
from edet.files import LARGE_FILE, blamed_on, read_text

SPLITS = ("train", "val", "train-2018", "val-2018")
HOW_TO_GET = (
    "Accept the terms at https://www.bdd100k.com, download the 100K images and the detection labels, and unpack them "
    "so that {root}/bdd100k holds images/100k/ and labels/."
)

_CLASSES = ("person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle", "traffic light", "traffic sign")
_OTHER_NAMES = {"pedestrian": "person", "motor": "motorcycle", "bike": "bicycle", "van": "car", "caravan": "car"}
_DISTRACTORS = {"other person": "person", "other vehicle": "car", "trailer": "truck"}  # its toolkit ignores these
_SIZE = 1280, 720


def read_split(name: str, split: str, root: Path) -> Split:
    """From the newest labels that are there, or with `-2018` from those of that year."""
    (part, _, year), labels = split.partition("-"), root / "bdd100k" / "labels"
    places = [labels / "det_20" / f"det_{part}.json"] * (not year)
    places += [labels / f"bdd100k_labels_images_{part}.json", labels / "100k" / part]
    place, records = next(filter(Path.exists, places), places[0]), []
    for path in sorted(place.glob("[!.]*.json")) if place.is_dir() else [place]:
        with blamed_on(path, "BDD100K label file"):
            frames = json.loads(read_text(path, LARGE_FILE))
            for frame in frames if isinstance(frames, list) else [frames]:
                records.append(_record(frame, root / "bdd100k" / "images" / "100k" / part, path))
    return coco_scored(name, _CLASSES, records)


def _record(frame: dict[str, Any], folder: Path, path: Path) -> Record:
    stem, boxes, labels, crowd = frame["name"].removesuffix(".jpg"), [], [], []
    # The files of one image each nest their objects in its one frame.
    for item in frame["frames"][0]["objects"] if "frames" in frame else frame.get("labels") or ():
        if box := item.get("box2d"):  # lanes and drivable areas have none
            category, attributes = item["category"], item.get("attributes") or {}
            kind = (_OTHER_NAMES | _DISTRACTORS).get(category, category)
            if kind not in _CLASSES:
                raise ValueError(f"'{kind}' in {stem} is not one of its classes. {suggest(kind, _CLASSES)}")
            boxes.append((box["x1"], box["y1"], box["x2"] + 1, box["y2"] + 1))  # its corners are inclusive
            labels.append(_CLASSES.index(kind))
            crowd.append(bool(category in _DISTRACTORS or attributes.get("crowd") or attributes.get("ignored")))
    record = Record.of(stem, folder / f"{stem}.jpg", _SIZE, boxes, labels, f"{path} (image {stem})", crowd)
    return replace(record, copy_of=str(record.image))
