"""COCO's result format: a JSON list of `image_id`, `category_id`, `bbox` and `score`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edet.data.records import Split
from edet.data.strays import without_strays
from edet.errors import EdetError
from edet.files import LARGE_FILE, blamed_on, read_text, write_text
from edet.metrics.boxes import Results, to_xywh


def write_results(path: Path, results: Results, split: Split) -> None:
    """Result labels index the split's classes, here and below."""
    boxes = to_xywh(results.boxes)
    rows = zip(results.images, results.labels, boxes.tolist(), results.scores.tolist(), strict=True)
    entries = [
        {"image_id": split.image_ids[image], "category_id": split.category_ids[label], "bbox": box, "score": score}
        for image, label, box, score in rows
    ]
    write_text(path, json.dumps(entries))


def read_results(path: Path, split: Split) -> Results:
    if split.benchmark != "coco":
        raise EdetError(f"{path} is a file, as COCO's results are, but {split.name} takes a folder of result files.")
    with blamed_on(path, "COCO result file"):
        entries = json.loads(read_text(path, LARGE_FILE))
        if not isinstance(entries, list):
            raise ValueError("it must be a list of detections")
        ids = [entry["image_id"] for entry in entries]
        images, kinds = _places(ids, split.image_ids), _places([e["category_id"] for e in entries], split.category_ids)
        rows = np.array([(*entry["bbox"], entry["score"]) for entry in entries], dtype=np.float64)
        if entries and (rows.shape[1] != 5 or not np.isfinite(rows).all() or (rows[:, 2:4] < 0).any()):
            raise ValueError("every score must be a finite number, and every bbox x, y, width, height")
    if (kinds < 0).any():  # most likely class indices, which would shift the ones that do exist
        stray = entries[kinds.argmin()]["category_id"]
        raise EdetError(f"{path} has the category_id {stray!r}, which {split.name} lacks. Use the label file's ids.")
    rows = rows.reshape(-1, 5)
    results = Results(images, kinds, np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]]), rows[:, 4])
    return without_strays(results, ids, path, split)


def _places(values: Sequence[Any], among: tuple[Any, ...]) -> np.ndarray:
    """−1 where there is none. Results that went through numpy have 7.0 for 7, and some writers give "7"."""
    places = {key: place for place, value in enumerate(among) for key in (value, str(value))}
    return np.array([places.get(value, places.get(str(value), -1)) for value in values], dtype=np.int64)
