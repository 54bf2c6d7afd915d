"""What the formats with one label file an image have in common."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from edet.data.images import SUFFIXES
from edet.data.own import PARTS
from edet.data.own.parts import Parts, part_named
from edet.data.records import Record, Split
from edet.errors import EdetError
from edet.files import files_in, read_lines
from edet.metrics.boxes import area

log = logging.getLogger(__name__)

_IMAGE_FOLDERS = ("images", "jpegimages", "image_2")  # preferred to masks and the other camera, which share names


def image_id(image: Path, root: Path) -> str:
    """Ids go into result files, so the bytes of a name that is not UTF-8, as from an old archive, are spelt out."""
    return os.fsencode(Path(os.path.relpath(image, root)).with_suffix("").as_posix()).decode(errors="backslashreplace")


def pair_with_images(root: Path, labels: list[Path]) -> dict[Path, Path]:
    """Each label file's image: the nearest one of the same name. One that has none gets a path that does not exist."""
    by_stem = defaultdict(list)
    for image in files_in(root, SUFFIXES):
        by_stem[image.stem.casefold()].append(image)

    def nearness(label: Path, image: Path) -> tuple[int, bool, bool]:
        shared_folders = len({*label.parent.parts} & {*image.parent.parts})
        return shared_folders, image.parent.name.lower() in _IMAGE_FOLDERS, image.stem == label.stem

    labels_of: dict[Path, Path] = {}
    for label in labels:
        candidates = by_stem.get(label.stem.casefold()) or [label.with_suffix(".jpg")]
        *others, image = sorted(candidates, key=lambda image: nearness(label, image))
        if others and nearness(label, others[-1]) == nearness(label, image):
            raise EdetError(f"{label} could be the labels of {others[-1]} or of {image}. Rename or remove one.")
        if labels_of.setdefault(image, label) != label:
            raise EdetError(f"{labels_of[image]} and {label} are both named after {image}. Is an image missing?")
    named = {image.stem.casefold() for image in labels_of}  # another file of such a name is a mask or a second camera
    folders = {image.parent for image in labels_of}
    bare = [
        i
        for stem, each in by_stem.items()
        for i in each
        if i not in labels_of and (stem not in named or i.parent in folders)
    ]
    if bare:
        log.warning("%d images have no label file, such as %s, and are left out.", len(bare), bare[0])
    return {label: image for image, label in labels_of.items()}


def part_lists(files: Iterable[Path]) -> dict[str, list[Path]]:
    """Those named after a part and nothing else. Earlier parts come first."""
    lists = [file for file in files if file.stem.isalpha()]
    if any(file.stem.lower() == "train" for file in lists):
        lists = [file for file in lists if file.stem.lower() != "trainval"]
    return {part: [file for file in lists if part_named(Path(file.stem)) == part] for part in PARTS}


def parts_in(root: Path, images: Iterable[Path]) -> Parts:
    """By the id lists in an ImageSets/ or its Main/, or else by the folders' names."""
    texts = [
        file for file in files_in(root, {".txt"}) if file.parent.as_posix().endswith(("ImageSets", "ImageSets/Main"))
    ]
    # Lists speak of the images beside their ImageSets. One that is in two takes the earlier part, so that none is
    # both learnt and scored.
    listed: dict[tuple[Path, str], str] = {}
    for part, files in part_lists(texts).items():
        for file in files:
            home = next(folder for folder in file.parents if folder.name == "ImageSets").parent
            for line in read_lines(file):
                listed.setdefault((home, line), part)

    def part_of(image: Path) -> str | None:
        endings = ["/".join((*image.parts[first:-1], image.stem)) for first in range(len(image.parts))]
        return next(filter(None, (listed.get(key) for key in product(image.parents, [*endings, image.name]))), None)

    parts = [part_of(image) if listed else part_named(image.parent.relative_to(root)) for image in images]
    if listed and not any(parts):
        home, example = next(iter(listed))
        raise EdetError(
            f"The lists in {home / 'ImageSets'} name none of the images. They have ids such as '{example}'."
        )
    return parts


def classes_among(names: Iterable[str]) -> tuple[str, ...]:
    """In alphabetical order, with spellings that differ only in letter case as one."""
    by_folded = {name.casefold(): name for name in sorted(set(names), reverse=True)}
    return tuple(by_folded[key] for key in sorted(by_folded))


def scored_as_coco(name: str, classes: tuple[str, ...], records: Sequence[Record]) -> Split:
    """With COCO's AP beside the open-set metrics. In result files, category ids count from 0."""
    sized = [replace(record, areas=area(record.boxes)) for record in records]
    return Split.of_coco(name, classes, sized, first_category=0)
