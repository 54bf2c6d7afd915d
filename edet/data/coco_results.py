"""COCO's result format: a JSON list of `image_id`, `category_id`, `bbox` and `score`."""

import json
import logging
from pathlib import Path

import numpy as np

from edet.data.records import Split
from edet.errors import EdetError
from edet.files import LARGE_FILE, blamed_on, read_text, write_text
from edet.metrics.boxes import Results, to_xywh

log = logging.getLogger(__name__)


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
    image_numbers, labels = ({str(i): n for n, i in enumerate(ids)} for ids in (split.image_ids, split.category_ids))
    with blamed_on(path, "COCO result file"):
        entries = json.loads(read_text(path, LARGE_FILE))
        if not isinstance(entries, list):
            raise ValueError("it must be a list of detections")
        images = np.array([image_numbers.get(str(entry["image_id"]), -1) for entry in entries], dtype=np.int64)
        kinds = np.array([labels.get(str(entry["category_id"]), -1) for entry in entries], dtype=np.int64)
        rows = np.array([(*entry["bbox"], entry["score"]) for entry in entries], dtype=np.float64)
        if entries and (rows.shape[1] != 5 or not np.isfinite(rows).all() or (rows[:, 2:4] < 0).any()):
            raise ValueError("every score must be a finite number, and every bbox x, y, width, height")
    if (kinds < 0).any():  # most likely class indices, which would shift the ones that do exist
        stray = entries[kinds.argmin()]["category_id"]
        raise EdetError(f"{path} has the category_id {stray!r}, which {split.name} lacks. Use the label file's ids.")
    if (images < 0).any():
        strays = f"{np.sum(images < 0):,} of {len(images):,} detections in {path} are on images outside {split.name}"
        if (images < 0).all():
            raise EdetError(f"{strays}, such as {entries[0]['image_id']!r}.")
        log.warning("%s (such as %r), and are left out.", strays, entries[images.argmin()]["image_id"])
    rows = rows.reshape(-1, 5)
    return Results(images, kinds, np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]]), rows[:, 4])[images >= 0]
