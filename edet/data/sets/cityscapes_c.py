"""Cityscapes' validation images, corrupted as they are read."""

from pathlib import Path

from edet.data import corruptions
from edet.data.records import Split
from edet.data.sets import cityscapes

SPLITS = corruptions.splits_of("val")
HOW_TO_GET = cityscapes.HOW_TO_GET


def read_split(name: str, split: str, root: Path) -> Split:
    return corruptions.corrupted(cityscapes.read_split(name, "val", root), split)
