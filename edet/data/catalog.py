"""From `NAME:SPLIT` to records, in the data sets' official layouts under `EDET_DATA`."""

import os
import pkgutil
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

from edet.data import coco, kitti, own, sets, shapes, voc, voc_coco
from edet.data.domains import VIEWS, in_view
from edet.data.own.parts import Parts, assign_parts, select_part
from edet.data.records import Split
from edet.errors import EdetError, MissingDataError, suggest

_PUBLIC = ("coco", "kitti", "shapes", "voc2007", "voc2012", "voc_coco")  # every other set is a module of `sets`
_SHIPPED_LISTS = Path(__file__).parent / "lists"


def data_root() -> Path:
    return Path(os.environ.get("EDET_DATA") or "data").expanduser()


def set_names() -> tuple[str, ...]:
    return *_PUBLIC, *(module.name for module in pkgutil.iter_modules(sets.__path__))


def without_view(spec: str) -> str:
    """`NAME:SPLIT` of `NAME:SPLIT@VIEW`. A path may hold an @ of its own."""
    plain, _, view = spec.rpartition("@")
    return plain if plain and view in VIEWS else spec


def parse_name(spec: str) -> tuple[str, str]:
    name, _, split = without_view(spec).partition(":")
    if is_own(spec):
        return name, split
    if name not in set_names():
        raise EdetError(f"There is no data set named '{name}'. {suggest(name, {*set_names(), *own.FORMATS})}")
    if not split:
        raise EdetError(f"'{spec}' names no split. Write NAME:SPLIT, such as voc2007:test.")
    module = reader_of(name)
    if "@" in split and (module or name == "coco"):
        raise EdetError(f"'{spec}' names no known view. {suggest(split.rpartition('@')[2], VIEWS)}")
    splits = module.SPLITS if module else shapes.SPLIT_SIZES if name == "shapes" else (split,)
    if split not in splits:
        raise EdetError(f"There is no split '{spec}'. {suggest(split, splits)}")
    return name, split


def reader_of(name: str) -> ModuleType | None:
    """None for a set that edet can download or generate."""
    return None if name in _PUBLIC + own.FORMATS else import_module(f"{sets.__name__}.{name}")


def is_own(spec: str) -> bool:
    return own.parse_own(without_view(spec)) is not None


def missing_data(spec: str, what: str) -> MissingDataError:
    """`what` says which files were looked for, and where."""
    if module := reader_of(parse_name(spec)[0]):
        how = module.HOW_TO_GET.format(root=data_root())
        return MissingDataError(spec, what, f"{how} Or set EDET_DATA to the folder that holds it.")
    advice = f"Run `edet data download {spec}`, or set EDET_DATA (now {data_root()}) to the folder that holds it."
    return MissingDataError(spec, what, "" if is_own(spec) else advice)


class Catalog:
    """Reads splits. Keep one while reading several, as they may share a large label file."""

    def __init__(self) -> None:
        self.root = data_root()
        self._splits: dict[str, Split] = {}
        self._own: dict[own.OwnData, tuple[Split, Parts]] = {}

    def read(self, spec: str) -> Split:
        """Reads the labels only; images are not touched."""
        try:
            split = self._read_once(*parse_name(spec))
        except FileNotFoundError as error:
            raise missing_data(spec, f"there is no {error.filename}") from error
        return split if spec == split.name else in_view(replace(split, name=spec), spec.rpartition("@")[2])

    def _read_once(self, name: str, split: str) -> Split:
        if (spec := f"{name}:{split}") not in self._splits:
            self._splits[spec] = self._read(spec, name, split)
        return self._splits[spec]

    def _read(self, spec: str, name: str, split: str) -> Split:
        if data := own.parse_own(spec):
            return self._read_own(spec, data)
        if module := reader_of(name):
            return module.read_split(spec, split, self.root)
        if name == "shapes":
            return shapes.read_split(spec, split)
        if name == "coco":
            return coco.read_split(spec, *coco.files_of(self.root, split))
        if name == "kitti":
            return kitti.read_split(spec, self.root / "kitti" / "training", self.id_list(name, split))
        if name == "voc_coco":
            read_coco = partial(self._read_once, "coco")
            return voc_coco.read_split(spec, self.id_list(name, split), self.voc_folder("voc2007"), read_coco)
        return voc.read_split(spec, self.voc_folder(name), self.id_list(name, split), name == "voc2007")

    def _read_own(self, spec: str, data: own.OwnData) -> Split:
        if (whole := data._replace(part=None)) not in self._own:
            data.path.stat()  # a missing one is named as such
            self._own[whole] = import_module(f"{own.__name__}.{data.format}").read(
                spec.removesuffix(f"#{data.part}"), data.path
            )
        split, given = self._own[whole]
        if data.part is None:
            return replace(split, name=spec)
        return select_part(split, assign_parts(split, given), spec, data.part)

    def voc_folder(self, name: str) -> Path:
        return self.root / "VOCdevkit" / name.upper()

    def id_list(self, name: str, split: str) -> Path:
        """The list under the data root; failing that, one of the `small_*` lists that ship with edet."""
        folders = {"voc_coco": self.root / name, "kitti": self.root / name / "ImageSets"}
        folder = folders.get(name, self.voc_folder(name) / "ImageSets" / "Main")
        own, shipped = folder / f"{split}.txt", _SHIPPED_LISTS / name / f"{split}.txt"
        if name == "voc_coco" and split in voc_coco.PUBLISHED_LISTS and not own.exists():
            return folder / voc_coco.PUBLISHED_LISTS[split]
        return shipped if shipped.exists() and not own.exists() else own
