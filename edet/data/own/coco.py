"""One COCO label file, or a folder with one for each part."""

import os
from dataclasses import replace
from pathlib import Path

from edet.data import coco
from edet.data.own.folders import image_id
from edet.data.own.parts import Parts, part_named
from edet.data.records import Record, Split, merged_classes
from edet.errors import EdetError
from edet.files import LARGE_FILE, files_in, read_text


def read(name: str, path: Path) -> tuple[Split, Parts]:
    files = _label_files(path) if path.is_dir() else [path]
    if not files:
        raise EdetError(f"{path} holds no COCO label file (.json).")
    splits = [coco.read_split(name, file) for file in files]
    if len(splits) == 1:
        return splits[0], [part_named(Path(os.path.relpath(r.file or "", path)).parent) for r in splits[0].records]
    # Each file numbers its images and categories in its own way, so paths and places take over.
    classes, records, parts = merged_classes(splits), dict[str, Record](), {}
    for file, split in zip(files, splits, strict=True):
        for record in split.with_classes(classes).records:
            assert record.file is not None
            own_id = image_id(record.file, path)
            if own_id in records:
                raise EdetError(
                    f"{records[own_id].origin} and {file} label the same image. Remove one, or name one file."
                )
            records[own_id], parts[own_id] = replace(record, id=own_id), part_named(file.relative_to(path))
    return Split.of_coco(name, classes, list(records.values()), first_category=0), list(parts.values())


def _label_files(folder: Path) -> list[Path]:
    """Without captions and keypoints, and without JSON that is something else, such as a run's."""
    files = files_in(folder, {".json"})
    instances = [file for file in files if file.name.startswith("instances_")]
    return instances or [file for file in files if '"categories"' in read_text(file, LARGE_FILE)]
