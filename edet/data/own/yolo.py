"""YOLO's folders: one text file an image, of `class cx cy w h` in fractions of it, with or without a data.yaml."""

import logging
import os
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from edet.data.images import SUFFIXES, upright_size
from edet.data.own import PARTS
from edet.data.own.folders import image_id, part_lists, scored_as_coco
from edet.data.own.parts import Parts, part_named
from edet.data.records import Record, Split
from edet.errors import EdetError
from edet.files import blamed_on, files_in, parse_lines, read_lines, read_text
from edet.settings import read_yaml

log = logging.getLogger(__name__)

_MOST_CLASSES = 100_000
_NOTHING = ("", "null", "~")
_FURTHEST = 1.5  # of the image's side; labelling tools overshoot by far less, and pixels by far more


def read(name: str, path: Path) -> tuple[Split, Parts]:
    root = Path(os.path.abspath(path if path.is_dir() else path.parent))  # noqa: PTH100 (resolving would follow links)
    file = _settings_file(root) if path.is_dir() else path
    settings = read_yaml(file, as_text=True) if file else {}  # a class may be called no, or 1.10
    with blamed_on(file or root, "YOLO data set"):
        parts = _listed_images(settings, root)
        if "train" not in parts.values():
            parts = {image: part_named(image.parent.relative_to(root)) for image in files_in(root, SUFFIXES)} | parts
        classes = _class_names(settings, root)
    labels = _label_files(list(parts), root)
    parse = partial(_line, classes=len(classes) or _MOST_CLASSES, keypoints="kpt_shape" in settings)
    records = []
    for image, label in labels.items():
        rows = np.array(parse_lines(label, parse) if label else []).reshape(-1, 5)
        size = upright_size(image, verify=False)
        records.append(
            Record.of(image_id(image, root), image, size, rows[:, 1:] * (size * 2), rows[:, 0], str(label or image))
        )
    if not classes:
        log.warning("%s has no data.yaml or classes.txt, so its classes are called by their numbers.", root)
        classes = tuple(map(str, range(1 + max(record.labels.max(initial=0) for record in records))))
    return scored_as_coco(name, classes, records), [parts[image] for image in labels]


def _settings_file(root: Path) -> Path | None:
    files = [file for file in sorted(root.glob("[!.]*.y*ml")) if "names" in read_yaml(file, as_text=True)]
    if len(files) > 1:
        raise EdetError(f"Both {files[0]} and {files[1]} name classes. Choose one, as in yolo:{files[0]}")
    return files[0] if files else None


def _class_names(settings: dict[str, Any], root: Path) -> tuple[str, ...]:
    names = settings.get("names")
    if isinstance(names, dict):
        names = [names[str(number)] for number in range(len(names))]
    elif names is None:
        files = [
            file
            for file in files_in(root, {".txt", ".names", ".labels"})
            if file.suffix != ".txt" or _is_class_list(file)
        ]
        lists = {tuple(read_text(file).strip().splitlines()): file for file in files}
        if len(lists) > 1:
            raise ValueError(f"{' and '.join(map(str, lists.values()))} list different classes")
        names = next(iter(lists), ())
    elif not isinstance(names, list):
        raise ValueError("names must be a list")
    classes = tuple(name.strip() for name in names)
    if "" in classes or len({name.casefold() for name in classes}) < len(classes):
        raise ValueError(f"each class needs a name of its own, but they are {', '.join(map(repr, classes[:100]))}")
    return classes


def _is_class_list(file: Path) -> bool:
    return file.name.lower() == "classes.txt"


def _listed_images(settings: dict[str, Any], root: Path) -> dict[Path, str | None]:
    """By the YAML file, or else by Darknet's lists. An image in two parts takes the earlier, so that none is both
    learnt and scored."""
    entries: dict[str, list[str]] = {part: [] for part in PARTS}
    for key, value in settings.items():
        if part := part_named(Path(key)):
            entries[part] += [
                entry for entry in ([value] if isinstance(value, str) else value) if entry not in _NOTHING
            ]
    if not any(entries.values()):
        entries = {part: [file.name for file in files] for part, files in part_lists(root.glob("*.txt")).items()}
    parts: dict[Path, str | None] = {}
    home = root / settings.get("path", "")
    for part, entry in [(key, each) for key in PARTS for each in entries[key]]:
        source = _located(entry, root, home)
        if source is None and part == "train":
            raise ValueError(f"there is no {entry}, its train part, in or near {root}")
        if source is None:  # exporters list parts that they do not write
            log.warning("There is no %s in or near %s, so that %s part is passed over.", entry, root, part)
        elif source.is_dir():
            parts = dict.fromkeys(files_in(source, SUFFIXES), part) | parts
        else:
            lines = read_lines(source)
            parts = {_located(line, source.parent, home) or root / line: part for line in lines} | parts
    return dict(sorted(parts.items()))


def _located(entry: str, root: Path, home: Path) -> Path | None:
    """`entry` is meant to start from `home`. Such paths are often another machine's, or begin with a needless ../,
    so their end will do. What lies under `root` comes first: a copy of a data set must not read the original."""
    steps = Path(entry.replace("\\", "/")).parts
    written = [Path(os.path.normpath(folder.joinpath(*steps))) for folder in (home, root)]
    words = [step for step in steps if step not in ("..", "/")]
    endings = [root.joinpath(*words[first:]) for first in range(len(words))]
    inside = [path for path in written[:1] if path.is_relative_to(root)]
    # The last word alone, such as images, says too little to come before the path as it is written.
    paths = [*inside, *endings[: max(1, len(endings) - 1)], *written, *endings]
    return next((path for path in paths if path.exists()), None)


def _label_files(images: list[Path], root: Path) -> dict[Path, Path | None]:
    """Under labels/ in place of the last images/, or beside the image. An image without one shows no objects."""

    @cache
    def texts_for(folder: Path) -> dict[str, Path]:
        steps, folders = folder.parts, [folder]
        if places := [place for place, step in enumerate(steps) if step.lower() == "images"]:
            folders += [Path(*steps[: places[-1]], word, *steps[places[-1] + 1 :]) for word in ("Labels", "labels")]
        texts = (file for each in folders for file in each.glob("[!.]*.[tT][xX][tT]") if not _is_class_list(file))
        return {file.stem: file for file in texts}

    @cache
    def in_any_case(folder: Path) -> dict[str, Path]:
        """Those that are no image's by their exact name."""
        stems = {image.stem for image in files_in(folder, SUFFIXES) if image.parent == folder}
        return {stem.casefold(): file for stem, file in texts_for(folder).items() if stem not in stems}

    labels = {i: texts_for(i.parent).get(i.stem) or in_any_case(i.parent).get(i.stem.casefold()) for i in images}
    owners: dict[Path, Path] = {}
    for image, label in labels.items():
        if label and owners.setdefault(label, image) != image:
            raise EdetError(f"{label} could be the labels of {owners[label]} or of {image}. Rename or remove one.")
    labelled = {image.parent for image, label in labels.items() if label}
    if not labelled:
        raise EdetError(
            f"{root} has no images with YOLO labels. Those go in labels/ beside images/, or beside each image."
        )
    if unlabelled := sorted({image.parent for image in images} - labelled):
        log.warning("No image in %s has a label file, so they are left out.", ", ".join(map(str, unlabelled[:5])))
    if bare := [image for image, label in labels.items() if not label and image.parent in labelled]:
        log.warning("%d images have no label file, such as %s, and are taken to show no objects.", len(bare), bare[0])
    if strays := [f for each in labelled for f in in_any_case(each).values() if f not in owners and f.parent != root]:
        log.warning("%d label files have no image, such as %s, and are left out.", len(strays), min(strays))
    return {image: label for image, label in labels.items() if image.parent in labelled}


def _line(words: list[str], classes: int, keypoints: bool) -> list[float]:
    """The class and the corners. A polygon or a turned box gives the upright box around it."""
    label, *numbers = map(float, words[:5] if keypoints else words)
    if len(numbers) == 4:
        x, y, width, height = numbers
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif len(numbers) >= 6 and len(numbers) % 2 == 0:
        corners = [min(numbers[::2]), min(numbers[1::2]), max(numbers[::2]), max(numbers[1::2])]
    else:
        raise ValueError(
            f"a YOLO label is `class cx cy w h` or a class and a polygon, but this has {len(words)} columns"
        )
    if not (label.is_integer() and 0 <= label < classes):
        raise ValueError(f"the class must be a whole number from 0 to {classes - 1}, not {words[0]}")
    if not all(abs(number) <= _FURTHEST for number in numbers):
        raise ValueError("the coordinates must be fractions of the image, from 0 to 1")
    return [label, *corners]
