"""A folder of images with one VOC XML file each, in any layout."""

from dataclasses import replace
from pathlib import Path

from edet.data.own.folders import classes_among, image_id, pair_with_images, parts_in
from edet.data.own.parts import Parts
from edet.data.records import Split, relabelling
from edet.data.voc import read_labels
from edet.errors import EdetError
from edet.files import files_in


def read(name: str, root: Path) -> tuple[Split, Parts]:
    images = pair_with_images(root, files_in(root, {".xml"}))
    if not images:
        raise EdetError(f"{root} is not a folder with VOC label files (.xml) in it.")
    labelled = [read_labels(label, image, image_id(image, root)) for label, image in images.items()]
    classes = classes_among(name for _, names in labelled for name in names)
    records = [replace(record, labels=relabelling(names, classes)[:-1]) for record, names in labelled]
    return Split(name, classes, records), parts_in(root, images.values())
