"""Cityscapes (Cordts et al. 2016): boxes around its instance masks, as mmdetection draws them."""

import errno
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import find_objects

from edet.data.records import Record, Split, coco_scored
from edet.errors import EdetError
from edet.progress import progress_bar

SPLITS = ("train", "val")
HOW_TO_GET = (
    "Sign in at https://www.cityscapes-dataset.com/downloads/, download gtFine_trainvaltest.zip and "
    "leftImg8bit_trainvaltest.zip, and unpack both in {root}/cityscapes."
)

_CLASSES = {24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle"}
_INSTANCES = 1000  # a pixel holds its class's id × this + its instance's number, or the bare id in a crowd
_MASK_ENDING = "_gtFine_instanceIds.png"


def read_split(name: str, split: str, root: Path, images: str = "leftImg8bit", ending: str = "") -> Split:
    """The images are `IMAGES/SPLIT/CITY/STEM_IMAGESENDING.png`."""
    labels = root / "cityscapes" / "gtFine" / split
    masks = sorted(labels.glob(f"*/[!.]*{_MASK_ENDING}"))
    if not masks:
        raise FileNotFoundError(errno.ENOENT, "", str(labels / "*" / f"*{_MASK_ENDING}"))
    with ThreadPoolExecutor() as pool:
        read = pool.map(partial(_read_record, root / "cityscapes" / images / split, f"_{images}{ending}.png"), masks)
        records = list(progress_bar(read, desc=f"reading {name}", total=len(masks), leave=False, unit="image"))
    return coco_scored(name, tuple(_CLASSES.values()), records)


def _read_record(folder: Path, ending: str, path: Path) -> Record:
    try:
        with Image.open(path) as mask:
            pixels = np.asarray(mask)
        if pixels.ndim != 2 or pixels.dtype.itemsize < 2:
            raise ValueError("it must be a 16-bit grey image")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise EdetError(f"{path} is not a valid Cityscapes instance mask: {error}") from error
    boxes, labels, crowd, areas = [], [], [], []
    for value, window in enumerate(find_objects(pixels), 1):
        if window and (kind := value // _INSTANCES or value) in _CLASSES:
            rows, columns = window
            boxes.append((columns.start, rows.start, columns.stop, rows.stop))
            labels.append(list(_CLASSES).index(kind))
            crowd.append(value < _INSTANCES)
            areas.append(np.count_nonzero(pixels[window] == value))
    stem = path.name.removesuffix(_MASK_ENDING)
    image = folder / path.parent.name / f"{stem}{ending}"
    record = Record.of(stem, image, pixels.shape[::-1], boxes, labels, f"{path} (image {image.name})", crowd, areas)
    return replace(record, copy_of=str(path))
