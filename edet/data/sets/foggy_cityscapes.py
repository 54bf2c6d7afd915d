"""Foggy Cityscapes (Sakaridis et al. 2018): Cityscapes' labels, and its images in simulated fog."""

from pathlib import Path

from edet.data.records import Split
from edet.data.sets import cityscapes

_DENSEST = "0.02"

SPLITS = tuple(f"{split}{fog}" for split in cityscapes.SPLITS for fog in ("", "-0.005", "-0.01", f"-{_DENSEST}"))
HOW_TO_GET = (
    "Sign in at https://www.cityscapes-dataset.com/downloads/, download gtFine_trainvaltest.zip and "
    "leftImg8bit_trainvaltest_foggy.zip, and unpack both in {root}/cityscapes."
)


def read_split(name: str, split: str, root: Path) -> Split:
    part, _, attenuation = split.partition("-")
    return cityscapes.read_split(name, part, root, "leftImg8bit_foggy", f"_beta_{attenuation or _DENSEST}")
