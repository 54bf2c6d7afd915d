"""The train, val and test parts of an own data set: as its files give them, and held out where they do not."""

import hashlib
import logging
import re
from dataclasses import replace
from pathlib import Path

from edet.data.own import PARTS
from edet.data.records import Record, Split
from edet.errors import MissingDataError

log = logging.getLogger(__name__)

Parts = list[str | None]

_HELD_OUT = 0.15  # for each of val and test
_NAMES = {"train": "train|training|trainval", "val": "val|valid|validation", "test": "test|testing"}


def part_named(relative: Path) -> str | None:
    """The part that a path such as valid/images/a.jpg or instances_train2017 speaks of, by its last such word."""
    words = re.findall(r"[a-z]+", relative.as_posix().lower())
    return next((part for word in reversed(words) for part in PARTS if re.fullmatch(_NAMES[part], word)), None)


def assign_parts(split: Split, given: Parts) -> Parts:
    named = set(given)
    if len(named) == 1 or named == {"train", None}:  # a lone train/ may well hold trains
        given, named = [None] * len(given), {None}
    if "train" not in named:
        given = [part or "train" for part in given]
    elif None in named:
        first = split.records[given.index(None)].id
        log.warning("%s: %d images, such as %s, are in none of its parts.", split.name, given.count(None), first)

    def assigned(part: str | None, record: Record) -> str | None:
        if part == "val" and "test" not in named:  # calibrating and scoring need images of their own
            return "val" if _lot(record) < 0.5 else "test"
        if part == "train" and "val" not in named:
            held = "val" if _lot(record) < _HELD_OUT else "test" if _lot(record) < 2 * _HELD_OUT else None
            return held if held and held not in named else part
        return part

    return list(map(assigned, given, split.records, strict=True))


def select_part(split: Split, parts: Parts, name: str, part: str) -> Split:
    rows = [row for row, own in enumerate(parts) if own == part]
    if not rows:
        raise MissingDataError(name, f"of {len(parts):,} images, none falls in this part", "Add images.")
    image_ids = tuple(split.image_ids[row] for row in rows) if split.image_ids else ()
    return replace(split, name=name, records=[split.records[row] for row in rows], image_ids=image_ids)


def _lot(record: Record) -> float:
    """In [0, 1), by the image's name alone, so that adding or moving images never takes one out of its part.
    Roboflow's augmented copies of an image share the name before `.rf.`, and so stay together."""
    assert record.file is not None
    digest = hashlib.sha256(record.file.stem.partition(".rf.")[0].encode(errors="replace")).digest()
    return int.from_bytes(digest[:8]) / 2**64
