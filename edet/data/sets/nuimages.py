"""nuImages (Caesar et al. 2020): its key frames, with the ten classes of nuScenes' detection task."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from edet.data.records import Record, Split, coco_scored
from edet.files import LARGE_FILE, blamed_on, read_text

SPLITS = tuple(f"{part}{cameras}" for part in ("train", "val", "mini") for cameras in ("", "-front"))
HOW_TO_GET = (
    "Sign in at https://www.nuscenes.org/nuimages, download the metadata and the samples (the sweeps are not needed), "
    "and unpack both in {root}/nuimages."
)

_CATEGORIES = {
    **{f"vehicle.{kind}": kind for kind in ("car", "truck", "trailer", "bicycle", "motorcycle")},
    **{f"vehicle.bus.{kind}": "bus" for kind in ("bendy", "rigid")},
    "vehicle.construction": "construction_vehicle",
    **{
        f"human.pedestrian.{kind}": "pedestrian" for kind in ("adult", "child", "construction_worker", "police_officer")
    },
    "movable_object.trafficcone": "traffic_cone",
    "movable_object.barrier": "barrier",
}
_CLASSES = tuple(dict.fromkeys(_CATEGORIES.values()))


def read_split(name: str, split: str, root: Path) -> Split:
    """Objects of its other categories, such as strollers and ambulances, are unknown."""
    part, _, front_only = split.partition("-")
    tables = root / "nuimages" / f"v1.0-{part}"
    with blamed_on(path := tables / "category.json", "nuImages table"):
        kinds = {row["token"]: _CATEGORIES.get(row["name"]) for row in _rows(path)}
    objects = defaultdict(list)
    with blamed_on(path := tables / "object_ann.json", "nuImages table"):
        for row in _rows(path):
            kind = kinds[row["category_token"]]
            objects[row["sample_data_token"]].append((row["bbox"], _CLASSES.index(kind) if kind else -1))
    records = []
    with blamed_on(path := tables / "sample_data.json", "nuImages table"):
        for row in _rows(path):
            if row["is_key_frame"] and (not front_only or "/CAM_FRONT/" in row["filename"]):
                token, image, size = row["token"], root / "nuimages" / row["filename"], (row["width"], row["height"])
                boxes, labels = ([item[field] for item in objects[token]] for field in (0, 1))
                records.append(Record.of(token, image, size, boxes, labels, f"{tables} (image {image.name})"))
    return coco_scored(name, _CLASSES, records)


def _rows(path: Path) -> list[dict[str, Any]]:
    return json.loads(read_text(path, LARGE_FILE))
