"""The open-set benchmark of Han et al. 2022: VOC2007 test images mixed with COCO images."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from edet.data import voc
from edet.data.records import Record, Split
from edet.errors import EdetError

# The paper's name for each split, and the name of its published list.
PUBLISHED_LISTS = {
    name: f"voc_coco_{file}_test.txt"
    for name, file in {
        "20": "20_40",
        "40": "20_60",
        "60": "20_80",
        "2500": "2500",
        "5000": "5000",
        "20000": "20000",
    }.items()
}
COCO_PARTS = ("val2017", "train2017")  # the small file first: the large one is read only if needed
_COCO_ID_DIGITS = 12


def is_coco_id(image_id: str) -> bool:
    return len(image_id) == _COCO_ID_DIGITS


def read_split(name: str, id_list: Path, voc_folder: Path, read_coco: Callable[[str], Split]) -> Split:
    ids = voc.read_ids(id_list)
    for image_id in ids:
        if not image_id.isdigit() or len(image_id) not in (6, _COCO_ID_DIGITS):
            raise EdetError(f"{id_list}: '{image_id}' is neither a 6-digit VOC2007 id nor a 12-digit COCO id.")
    records = {image_id: voc.read_record(voc_folder, image_id) for image_id in ids if not is_coco_id(image_id)}
    wanted, absent = set(ids) - records.keys(), None
    for part in COCO_PARTS:
        if not wanted:
            break
        try:
            coco = read_coco(part)
        except FileNotFoundError as error:
            absent = error
            continue
        listed = [record for record in coco.records if record.id.zfill(_COCO_ID_DIGITS) in wanted]
        records |= {
            record.id: record
            for record in map(_as_voc, replace(coco, records=listed).with_classes(voc.CLASSES).records)
        }
        wanted -= records.keys()
    if wanted:
        raise absent or EdetError(f"{id_list} lists images that COCO's labels lack, such as {min(wanted)}.")
    return Split(name, voc.CLASSES, [records[image_id] for image_id in ids])


def _as_voc(record: Record) -> Record:
    """As the benchmark converted it: corners plus 1, truncated, read as VOC's; crowds are ordinary objects."""
    boxes = np.trunc(record.boxes + 1) - (1, 1, 0, 0)
    return replace(record, id=record.id.zfill(_COCO_ID_DIGITS), boxes=boxes, crowd=np.zeros_like(record.crowd))
