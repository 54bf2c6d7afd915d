"""COCO's JSON labels."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from edet.data.records import Record, Split
from edet.files import LARGE_FILE, blamed_on, read_text, require_distinct

_UNUSED_KEYS = ("segmentation", "keypoints")


def files_of(root: Path, part: str) -> tuple[Path, Path]:
    """The label file and the image folder of a published part, such as val2017."""
    return root / "coco" / "annotations" / f"instances_{part}.json", root / "coco" / part


def read_split(name: str, path: Path, image_folder: Path | None = None) -> Split:
    """Classes are the file's categories in order of id, whatever those ids are."""
    with blamed_on(path, "COCO label file"):
        # Masks are most of train2017's 450 MB; dropping them while parsing saves gigabytes.
        content = json.loads(read_text(path, LARGE_FILE), object_hook=_without_masks)
        categories = _categories(content)
        classes = tuple(category["name"] for category in categories)
        if not content["images"]:
            raise ValueError("it lists no images")
        require_distinct([category["id"] for category in categories], "category id", path)
        require_distinct(classes, "category name", path)
        require_distinct([str(image["id"]) for image in content["images"]], "image id", path)
        for image in content["images"]:
            image["file_name"] = image["file_name"].replace("\\", "/")  # as written on Windows
        labels = {category["id"]: index for index, category in enumerate(categories)}
        objects: dict[Any, list[dict[str, Any]]] = {image["id"]: [] for image in content["images"]}
        for item in content.get("annotations", []):
            if item["image_id"] not in objects or item["category_id"] not in labels:
                ids = f"image_id {item['image_id']!r} and category_id {item['category_id']!r}"
                raise ValueError(f"an annotation has {ids}, and the file does not list both")
            objects[item["image_id"]].append(item)
        folder = image_folder or _find_image_folder(path, [image["file_name"] for image in content["images"]])
        records = [_record(image, objects[image["id"]], labels, folder, path) for image in content["images"]]
    return Split(name, classes, records, benchmark="coco", category_ids=tuple(labels), image_ids=tuple(objects))


def _categories(content: dict[str, Any]) -> list[dict[str, Any]]:
    """Roboflow adds a parent with no objects, named after the project and so often after a class. That one goes."""
    if nameless := [item["id"] for item in content["categories"] if item["name"] in (None, "")]:
        raise ValueError(f"the category {nameless[0]} has no name")
    categories = [{**item, "name": str(item["name"]).strip()} for item in content["categories"]]
    used, names = (
        {item["category_id"] for item in content.get("annotations", [])},
        Counter(c["name"] for c in categories),
    )
    kept = [c for c in categories if c["id"] in used or names[c["name"]] == 1 or c.get("supercategory") != "none"]
    return sorted(kept, key=lambda category: category["id"])


def _without_masks(item: dict[str, Any]) -> dict[str, Any]:
    for key in _UNUSED_KEYS:
        item.pop(key, None)
    return item


def _find_image_folder(path: Path, file_names: list[str]) -> Path:
    """Where labelling tools put the images of the label file `path`. Subsets often reuse file names, so
    folders named after the file come first."""
    here, subset = path.parent, path.stem.removeprefix("instances_")
    named = [parent / subset for parent in (here, here / "images", here.parent, here.parent / "images")]
    folders = [*named, here, here / "images", here.parent / "images", here / "data"]
    return next((folder for folder in folders if any((folder / name).is_file() for name in file_names[:20])), here)


def _record(
    image: dict[str, Any], objects: list[dict[str, Any]], labels: dict[Any, int], folder: Path, path: Path
) -> Record:
    boxes = np.array([item["bbox"] for item in objects], dtype=np.float64).reshape(len(objects), 4)
    areas = [item.get("area") or width * height for item, (_, _, width, height) in zip(objects, boxes, strict=True)]
    boxes[:, 2:] += boxes[:, :2]
    kinds = [labels[item["category_id"]] for item in objects]
    crowd = [int(item.get("iscrowd") or 0) for item in objects]
    name, size = image["file_name"], (image["width"], image["height"])
    return Record.of(str(image["id"]), folder / name, size, boxes, kinds, f"{path} (image {name})", crowd, areas)
