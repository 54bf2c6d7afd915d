"""COCO's validation images, corrupted as they are read."""

from pathlib import Path

from edet.data import coco, corruptions
from edet.data.records import Split

SPLITS = corruptions.splits_of("val2017")
HOW_TO_GET = "Run `edet data download coco:val2017`, which puts the clean images in {root}/coco."


def read_split(name: str, split: str, root: Path) -> Split:
    return corruptions.corrupted(coco.read_split(name, *coco.files_of(root, "val2017")), split)
