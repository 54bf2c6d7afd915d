"""The user's own labelled images, as `FORMAT:PATH`. Each format's module gives `read(name, path)`: the whole set, and
for each record the part that the files put it in, if they do."""

import re
from pathlib import Path
from typing import NamedTuple

from edet.errors import EdetError, suggest

FORMATS = ("coco", "kitti", "voc", "yolo")
PARTS = ("train", "val", "test")


class OwnData(NamedTuple):
    format: str
    path: Path
    part: str | None

    @property
    def title(self) -> str:
        """A name for a run on it. A label file's own name, such as data.yaml, tells less than its folder's."""
        path = self.path.absolute()
        return (path if path.is_dir() else path.parent).name or self.format


def parse_own(spec: str) -> OwnData | None:
    """None for a published set. `coco` and `kitti` name those too, so their paths need a slash or the .json."""
    name, _, rest = spec.partition(":")
    if name not in FORMATS or not rest:
        return None
    if name in ("coco", "kitti") and not re.search(r"[/\\]|^\.+(#|$)|\.json(#|$)", rest, re.IGNORECASE):
        return None
    path, _, part = rest.rpartition("#")
    if not path or not part.isalpha() or Path(rest).expanduser().exists():
        return OwnData(name, Path(rest).expanduser(), None)
    if part not in PARTS:
        raise EdetError(f"'{spec}' names no part. {suggest(part, PARTS)}")
    return OwnData(name, Path(path).expanduser(), part)
