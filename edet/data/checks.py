"""Finding bad data before it costs any training time."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from edet import distributed
from edet.data.catalog import Catalog, is_own, missing_data
from edet.data.images import upright_size
from edet.data.records import Record, Split
from edet.errors import EdetError, MissingDataError
from edet.labels import UNKNOWN
from edet.progress import progress_bar

log = logging.getLogger(__name__)

_SHOWN, _THREADS = 5, 4
# Labelling tools let a box run a little past the edge. Corners misread as sizes run far past it.
_OVERHANG_SHARE, _OVERHANG_PIXELS = 0.05, 2


def read_checked(catalog: Catalog, specs: Sequence[str], skip_missing: bool = False) -> list[Split]:
    """All ranks get the same splits or the same error, even if only one node lacks the files."""
    splits, sound = [], set[str]()
    for spec in specs:
        if absence := first_gap(catalog, spec):
            if not skip_missing:
                raise absence
            log.warning("Going on without %s", absence)
            continue
        split = catalog.read(spec)
        split = replace(split, records=list(map(_sized, split.records)))
        # The benchmark's splits share most of their images.
        _check_records(replace(split, records=[record for record in split.records if record.origin not in sound]))
        sound |= {record.origin for record in split.records}
        splits.append(split)
    return splits


def describe(records: list[Record], classes: tuple[str, ...]) -> str:
    known = [int(record.trainable.sum()) for record in records]
    unknown = sum(int(np.sum(record.labels == UNKNOWN)) for record in records)
    return (
        f"{len(records):,} images ({known.count(0):,} with no known objects), "
        f"{sum(known):,} objects of {len(classes)} known classes, {unknown:,} unknown objects."
    )


def first_gap(catalog: Catalog, spec: str) -> MissingDataError | None:
    """What a split lacks on any rank, or None if it is whole."""
    return next(filter(None, distributed.gather_objects(_own_gap(catalog, spec))), None)


def _own_gap(catalog: Catalog, spec: str) -> MissingDataError | None:
    try:
        split = catalog.read(spec)
    except MissingDataError as error:
        return error
    if absent := split.absent_images():
        return missing_data(spec, f"{len(absent):,} of {len(split.records):,} images are missing, such as {absent[0]}")
    return None


def _sized(record: Record) -> Record:
    if (record.width and record.height) or not isinstance(record.image, Path):
        return record
    width, height = upright_size(record.image, verify=False)
    return replace(record, width=width, height=height)


def _check_records(split: Split) -> None:
    """Raises unless every image decodes to its labelled size, and every box makes sense. Ranks share the work."""
    # Published COCO has a few boxes with no area, which users cannot fix; training leaves those out.
    allow_empty = split.name.startswith(("coco:", "coco_c:")) and not is_own(split.name)
    share = split.records[distributed.rank() :: distributed.world_size()]
    with ThreadPoolExecutor(_THREADS) as pool:
        checked = pool.map(lambda record: _image_fault(record) or _box_fault(record, allow_empty), share)
        found = list(progress_bar(checked, desc=f"checking {split.name}", total=len(share), leave=False, unit="image"))
    faults = [fault for part in distributed.gather_objects(list(filter(None, found))) for fault in part]
    reach = [record.boxes.max() for record in split.records if len(record.boxes)]
    if reach and max(reach) <= 2:
        faults.append(f"{split.records[0].origin}: the boxes look like fractions of the image. Give them in pixels.")
    if faults:
        more = [f"... and {len(faults) - _SHOWN:,} more"] * (len(faults) > _SHOWN)
        raise EdetError("\n  ".join([f"{split.name} has bad data:", *faults[:_SHOWN], *more]))


def _image_fault(record: Record) -> str | None:
    if record.file is None:
        return None
    try:
        width, height = upright_size(record.file)
    except EdetError as error:
        return str(error)
    if (width, height) == (record.width, record.height):
        return None
    return (
        f"{record.file} is {width}×{height} once upright (EXIF rotation applied), "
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
