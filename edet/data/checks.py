"""Finding bad data before it costs any training time."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from edet import distributed
from edet.data.catalog import Catalog, is_own_file, missing_data
from edet.data.images import verified_size
from edet.data.records import Record, Split
from edet.errors import EdetError, MissingDataError
from edet.structures import UNKNOWN

log = logging.getLogger(__name__)

_SHOWN, _THREADS = 5, 4
# Labelling tools let a box run a little past the edge. Corners misread as sizes run far past it.
_OVERHANG_SHARE, _OVERHANG_PIXELS = 0.05, 2


def read_checked(catalog: Catalog, specs: Sequence[str], skip_missing: bool = False) -> list[Split]:
    splits = []
    for spec in specs:
        try:
            split = catalog.read(spec)
            check_split(split)
            splits.append(split)
        except MissingDataError as error:
            if not skip_missing:
                raise
            log.warning("Going on without %s", error)
    return splits


def describe(records: list[Record], classes: tuple[str, ...]) -> str:
    known = [int(record.trainable.sum()) for record in records]
    unknown = sum(int(np.sum(record.labels == UNKNOWN)) for record in records)
    return (
        f"{len(records):,} images ({known.count(0):,} with no known objects), "
        f"{sum(known):,} objects of {len(classes)} known classes, {unknown:,} unknown objects."
    )


def require_images(split: Split) -> None:
    if absent := split.absent_images():
        count = f"{len(absent):,} of {len(split.records):,}"
        raise missing_data(split.name, f"{count} images are missing, such as {absent[0]}")


def check_split(split: Split) -> None:
    """Raises unless every image decodes to its labelled size, and every box makes sense. Ranks share the work."""
    require_images(split)
    # Published COCO has a few boxes with no area, which users cannot fix; training leaves those out.
    allow_empty = split.name.startswith("coco:") and not is_own_file(split.name)
    share = split.records[distributed.rank() :: distributed.world_size()]
    with ThreadPoolExecutor(_THREADS) as pool:
        found = list(pool.map(lambda record: _image_fault(record) or _box_fault(record, allow_empty), share))
    faults = [fault for part in distributed.gather_objects(list(filter(None, found))) for fault in part]
    if faults:
        more = [f"... and {len(faults) - _SHOWN:,} more"] * (len(faults) > _SHOWN)
        raise EdetError("\n  ".join([f"{split.name} has bad data:", *faults[:_SHOWN], *more]))


def _image_fault(record: Record) -> str | None:
    if not isinstance(record.image, Path):
        return None
    try:
        width, height = verified_size(record.image)
    except EdetError as error:
        return str(error)
    if (width, height) == (record.width, record.height):
        return None
    return (
        f"{record.image} is {width}×{height} once upright (EXIF rotation applied), "
        f"but {record.origin} says {record.width}×{record.height}"
    )


def _box_fault(record: Record, allow_empty: bool) -> str | None:
    size = np.array([record.width, record.height])
    low, high, margin = record.boxes[:, :2], record.boxes[:, 2:], _OVERHANG_SHARE * size + _OVERHANG_PIXELS
    tests = {
        "is not finite": ~np.isfinite(record.boxes),
        "has no area. Is it x, y, width, height where corners belong?": high < low if allow_empty else high <= low,
        f"lies outside the {record.width}×{record.height} image. Is it corners where x, y, width, height belong?": (
            (low < -margin) | (high > size + margin)
        ),
    }
    for complaint, failed in tests.items():
        if failed.any():
            return f"{record.origin}: the box with corners {record.boxes[failed.any(1)][0].tolist()} {complaint}"
    return None
