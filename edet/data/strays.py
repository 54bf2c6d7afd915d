"""Results on images that a split lacks, as when one file holds the results for several splits."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edet.data.records import Split
from edet.errors import EdetError
from edet.metrics.boxes import Results

log = logging.getLogger(__name__)


def without_strays(results: Results, ids: Sequence[object], path: Path, split: Split) -> Results:
    """A stray's image is −1. `ids` [N] are the images as the file names them."""
    inside = results.images >= 0
    if not inside.all():
        strays = f"{np.sum(~inside):,} of {len(ids):,} detections in {path} are on images outside {split.name}"
        if not inside.any():
            raise EdetError(f"{strays}. Their ids look like '{ids[0]}', and the split's like '{split.records[0].id}'.")
        log.warning("%s (such as '%s'), and are left out.", strays, ids[int(inside.argmin())])
    return results[inside]
