"""The VOC devkit's result format: one file a class, with lines of `image score x1 y1 x2 y2`."""

import json
import logging
import re
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np

from edet.data.records import Split
from edet.data.strays import without_strays
from edet.errors import EdetError, suggest
from edet.files import LARGE_FILE, read_text, write_text
from edet.labels import UNKNOWN, UNKNOWN_NAME, find_class
from edet.metrics.boxes import Results

log = logging.getLogger(__name__)

_ONE_BASED = (1, 1, 0, 0)
_CLASS_LIST = "classes.json"  # ours, and optional: the classes that the model knew
_DEVKIT_PREFIX = re.compile(r"^comp\d+_det_[a-z]+_")


def write_results(folder: Path, results: Results, split: Split) -> None:
    write_text(folder / _CLASS_LIST, json.dumps(split.classes))
    for label, name in [*enumerate(split.classes), (UNKNOWN, UNKNOWN_NAME)]:
        chosen = results.labels == label
        rows = np.column_stack([results.scores[chosen], results.boxes[chosen] + _ONE_BASED]).tolist()
        # Not rounded as the devkit does, which would tie scores and move the figures.
        lines = [
            f"{split.records[image].id} {' '.join(f'{value:.9g}' for value in row)}\n"
            for image, row in zip(results.images[chosen], rows, strict=True)
        ]
        write_text(folder / f"{quote(name, safe=' ')}.txt", "".join(lines))


def known_classes(folder: Path, split: Split) -> tuple[str, ...]:
    """The classes that the results' model knew: those that edet saved with them, or else the split's."""
    if not (folder / _CLASS_LIST).is_file():
        return split.known_classes
    try:
        return tuple(map(str, json.loads(read_text(folder / _CLASS_LIST))))
    except (TypeError, ValueError) as error:
        raise EdetError(f"{folder / _CLASS_LIST} must be a JSON list of class names: {error}") from error


def read_results(folder: Path, split: Split) -> Results:
    files = _class_files(folder, split.classes)
    image_numbers = {record.id: number for number, record in enumerate(split.records)}
    ids, labels, tables = [], [], []
    for label, path in files.items():
        file_ids, table = _read_file(path)
        ids += file_ids
        labels += [label] * len(table)
        tables.append(table)
    images = np.array([image_numbers.get(image_id, -1) for image_id in ids], dtype=np.int64)
    table = np.concatenate(tables)
    results = Results(images, np.array(labels, dtype=np.int64), table[:, 1:] - _ONE_BASED, table[:, 0])
    return without_strays(results, ids, folder, split)


def _class_files(folder: Path, classes: tuple[str, ...]) -> dict[int, Path]:
    # macOS leaves a `._NAME` beside each file that it archives.
    paths = sorted(path for path in folder.glob("*.[tT][xX][tT]") if not path.name.startswith("._"))
    if not paths:
        raise EdetError(
            f"{folder} is not a folder of result files. It needs CLASS.txt for each class, and unknown.txt."
        )
    names, files = (*classes, UNKNOWN_NAME), dict[int, Path]()
    for path in paths:
        name = _DEVKIT_PREFIX.sub("", unquote(path.stem))
        index = find_class(name, names)
        if index == UNKNOWN:
            # OpenDet's evaluator leaves a blank file for each of its unused outputs.
            if read_text(path).strip():
                raise EdetError(f"{path} is named after no known class. {suggest(name, names)}")
            continue
        label = UNKNOWN if index == len(classes) else index
        if files.setdefault(label, path) != path:
            raise EdetError(f"{files[label]} and {path} are results for the same class.")
    if not files:
        raise EdetError(f"No file in {folder} is named after one of the classes: {', '.join(names)}.")
    if absent := [name for label, name in enumerate(classes) if label not in files]:
        log.warning("%s has no file for %s, which counts as no detections.", folder, ", ".join(absent))
    return files


def _read_file(path: Path) -> tuple[list[str], np.ndarray]:
    """Image ids, and [N, 5] scores and corners."""
    lines = [line.strip() for line in read_text(path, LARGE_FILE).splitlines()]
    filled = list(filter(None, lines))
    if (parsed := _parse(filled)) is not None:
        return parsed
    number, line = next((number, line) for number, line in enumerate(lines, 1) if line and _parse([line]) is None)
    raise EdetError(
        f"{path}, line {number}: expected `image score x1 y1 x2 y2` with finite numbers, not '{line[:100]}'."
    )


def _parse(lines: list[str]) -> tuple[list[str], np.ndarray] | None:
    """None if any line is wrong. An id may hold spaces, so the numbers are counted from the right."""
    if not lines:
        return [], np.zeros((0, 5))
    try:
        table = np.loadtxt(lines, usecols=range(-5, 0), comments=None, ndmin=2)
        ids = [line.rsplit(maxsplit=5)[-6] for line in lines]
    except IndexError, ValueError:
        return None
    # In inclusive pixels, a box under one pixel wide ends up to 1 before it starts; rounding adds a little.
    return (ids, table) if np.isfinite(table).all() and (table[:, 3:] >= table[:, 1:3] - 1.5).all() else None
