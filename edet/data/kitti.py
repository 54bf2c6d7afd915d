"""KITTI's 2D object benchmark: its layout, and the text format of both labels and results."""

import math
from pathlib import Path

import numpy as np

from edet.data.records import Record, Split
from edet.data.voc import read_ids
from edet.errors import suggest
from edet.files import parse_lines
from edet.metrics.kitti import CLASSES, TYPES

LABEL_COLUMNS = 15
_TYPE_NUMBERS = {name.casefold(): number for number, name in enumerate(TYPES)}
_IMAGE_SUFFIXES = (".jpeg", ".jpg", ".png")  # the last that a frame has is used


def read_split(name: str, folder: Path, id_list: Path) -> Split:
    """`folder` holds label_2/ and image_2/. Types other than the three classes are kept for the evaluator alone."""
    frames, labels = folder / "image_2", folder / "label_2"
    files = [path for path in frames.glob("*") if path.suffix.lower() in _IMAGE_SUFFIXES]
    images = {path.stem: path for path in sorted(files, key=lambda path: _IMAGE_SUFFIXES.index(path.suffix.lower()))}
    records = []
    for frame in read_ids(id_list):
        path = labels / f"{frame}.txt"
        rows = read_rows(path, scored=False)[:, :7]
        objects = rows[rows[:, 0] < len(CLASSES)]
        none = np.zeros(len(objects), dtype=bool)
        image = images.get(frame) or frames / f"{frame}.png"
        types = objects[:, 0].astype(np.int64)
        records.append(Record(frame, image, 0, 0, objects[:, 3:], types, none, none, str(path), kitti_rows=rows))
    return Split(name, CLASSES, records, benchmark="kitti")


def read_rows(path: Path, scored: bool) -> np.ndarray:
    """[M, 8]: each line's index into `TYPES`, truncation, occlusion, four corners, and score if `scored`."""

    def parse(words: list[str]) -> tuple[float, ...]:
        if len(words) != LABEL_COLUMNS + scored:
            what = "result (a label and a score)" if scored else "label"
            raise ValueError(f"a KITTI {what} has {LABEL_COLUMNS + scored} columns, not {len(words)}")
        if (kind := _TYPE_NUMBERS.get(words[0].casefold())) is None:
            raise ValueError(f"'{words[0][:50]}' is not a KITTI type. {suggest(words[0][:50], TYPES)}")
        row = (kind, *map(float, (*words[1:3], *words[4:8], words[-1] if scored else 0)))
        if not math.isfinite(sum(row)) or row[5] < row[3] or row[6] < row[4]:
            raise ValueError("the numbers must be finite, and the box left, top, right, bottom")
        return row

    return np.array(parse_lines(path, parse), dtype=np.float64).reshape(-1, 8)
