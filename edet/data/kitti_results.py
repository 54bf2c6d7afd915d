"""KITTI's result format: one file a frame, with lines like a label's and then the score."""

import logging
from pathlib import Path

import numpy as np

from edet.data.kitti import read_rows
from edet.data.records import Split
from edet.errors import EdetError
from edet.files import atomic
from edet.metrics.boxes import Results
from edet.metrics.kitti import TYPES

log = logging.getLogger(__name__)

# The devkit's values for what a 2D detector does not estimate.
_LINE = "{} -1 -1 -10 {:.9g} {:.9g} {:.9g} {:.9g} -1 -1 -1 -1000 -1000 -1000 -10 {:.9g}\n"


def write_results(folder: Path, results: Results, split: Split) -> None:
    """Result labels index `TYPES`, here and below."""
    lines: list[list[str]] = [[] for _ in split.records]
    for image, label, box, score in zip(results.images, results.labels, results.boxes, results.scores, strict=True):
        lines[image].append(_LINE.format(TYPES[label], *box, score))
    for record, own in zip(split.records, lines, strict=True):
        with atomic(folder / f"{Path(record.id).name}.txt", durable=False) as scratch:
            scratch.write_text("".join(own), encoding="utf-8")


def read_results(folder: Path, split: Split) -> Results:
    folder = folder / "data" if (folder / "data").is_dir() else folder  # where the devkit looks
    files = {path.stem: path for path in folder.glob("*.[tT][xX][tT]")}
    present = [number for number, record in enumerate(split.records) if record.id in files]
    if not present:
        raise EdetError(
            f"{folder} has no result file for any frame of {split.name}, such as {split.records[0].id}.txt."
        )
    if absent := len(split.records) - len(present):
        log.warning("%s has no file for %d frames of %s, which counts as no detections.", folder, absent, split.name)
    tables = [read_rows(files[split.records[number].id], scored=True) for number in present]
    rows = np.concatenate(tables)
    return Results(np.repeat(present, list(map(len, tables))), rows[:, 0].astype(np.int64), rows[:, 3:7], rows[:, 7])
