"""Sim10K (Johnson-Roberson et al. 2017): rendered street scenes, in VOC's layout."""

from dataclasses import replace
from pathlib import Path

from edet.data import voc
from edet.data.records import Split, coco_scored, relabelling

_PARTS = {"trainval10k": slice(None), "first8k": slice(8000), "last1k": slice(-1000, None)}  # of its one list
_CLASSES = ("car", "motorbike", "person")

SPLITS = tuple(_PARTS)
HOW_TO_GET = (
    "Follow the links in https://github.com/umautobots/driving-in-the-matrix to the 10k images, the 10k annotations "
    "and the image sets, and unpack them so that {root}/sim10k holds VOC2012/."
)


def read_split(name: str, split: str, root: Path) -> Split:
    folder, table = root / "sim10k" / "VOC2012", relabelling(voc.CLASSES, _CLASSES)
    ids = voc.read_ids(folder / "ImageSets" / "Main" / "trainval10k.txt")[_PARTS[split]]
    records = (voc.read_record(folder, image_id) for image_id in ids)
    return coco_scored(name, _CLASSES, [replace(record, labels=table[record.labels]) for record in records])
