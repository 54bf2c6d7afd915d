"""From `NAME:SPLIT` to records, in the data sets' official layouts under `EDET_DATA`."""

import os
from pathlib import Path

from edet.data import coco, kitti, shapes, voc, voc_coco
from edet.data.records import Split
from edet.errors import EdetError, MissingDataError, suggest

NAMES = ("coco", "kitti", "shapes", "voc2007", "voc2012", "voc_coco")
_SHIPPED_LISTS = Path(__file__).parent / "lists"


def data_root() -> Path:
    return Path(os.environ.get("EDET_DATA") or "data").expanduser()


def parse_name(spec: str) -> tuple[str, str]:
    name, _, split = spec.partition(":")
    if name not in NAMES:
        raise EdetError(f"There is no data set named '{name}'. {suggest(name, NAMES)}")
    if not split:
        raise EdetError(f"'{spec}' names no split. Write NAME:SPLIT, such as voc2007:test.")
    if name == "shapes" and split not in shapes.SPLIT_SIZES:
        raise EdetError(f"There is no split '{spec}'. {suggest(split, shapes.SPLIT_SIZES)}")
    return name, split


def is_own_file(split: str) -> bool:
    return split.lower().endswith(".json")


def missing_data(spec: str, what: str) -> MissingDataError:
    """`what` says which files were looked for, and where."""
    advice = f"Run `edet data download {spec}`, or set EDET_DATA (now {data_root()}) to the folder that holds it."
    return MissingDataError(spec, what, "" if is_own_file(spec) else advice)


class Catalog:
    """Reads splits. Keep one while reading several, as they may share a large label file."""

    def __init__(self) -> None:
        self.root = data_root()
        self._coco_parts: dict[str, Split] = {}

    def read(self, spec: str) -> Split:
        """Reads the labels only; images are not touched."""
        name, split = parse_name(spec)
        try:
            if name == "shapes":
                return shapes.read_split(spec, split)
            if name == "coco":
                return coco.read_split(spec, Path(split).expanduser()) if is_own_file(split) else self._coco(split)
            if name == "kitti":
                return kitti.read_split(spec, self.root / "kitti" / "training", self.id_list(name, split))
            if name == "voc_coco":
                return voc_coco.read_split(spec, self.id_list(name, split), self.voc_folder("voc2007"), self._coco)
            return voc.read_split(spec, self.voc_folder(name), self.id_list(name, split), name == "voc2007")
        except FileNotFoundError as error:
            raise missing_data(spec, f"there is no {error.filename}") from error

    def voc_folder(self, name: str) -> Path:
        return self.root / "VOCdevkit" / name.upper()

    def coco_labels(self, part: str) -> Path:
        return self.root / "coco" / "annotations" / f"instances_{part}.json"

    def id_list(self, name: str, split: str) -> Path:
        """The list under the data root; failing that, one of the `small_*` lists that ship with edet."""
        folders = {"voc_coco": self.root / name, "kitti": self.root / name / "ImageSets"}
        folder = folders.get(name, self.voc_folder(name) / "ImageSets" / "Main")
        own, shipped = folder / f"{split}.txt", _SHIPPED_LISTS / name / f"{split}.txt"
        if name == "voc_coco" and split in voc_coco.PUBLISHED_LISTS and not own.exists():
            return folder / voc_coco.PUBLISHED_LISTS[split]
        return shipped if shipped.exists() and not own.exists() else own

    def _coco(self, part: str) -> Split:
        if part not in self._coco_parts:
            self._coco_parts[part] = coco.read_split(f"coco:{part}", self.coco_labels(part), self.root / "coco" / part)
        return self._coco_parts[part]
