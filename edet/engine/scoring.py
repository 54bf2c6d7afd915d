"""A split's metrics and result files, by its benchmark. It imports no torch, so scoring files starts at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edet.data import coco_results, kitti_results, voc_results
from edet.data.catalog import Catalog
from edet.data.records import Split, relabelling
from edet.errors import EdetError
from edet.labels import UNKNOWN, find_class
from edet.metrics import kitti
from edet.metrics.boxes import Metrics, Objects, Results, area
from edet.metrics.calibration import calibration_metrics, known_flagged, lrp_thresholds
from edet.metrics.coco import coco_metrics, quick_coco_metrics
from edet.metrics.open_set import open_set_metrics
from edet.report.tables import Scores


@dataclass(frozen=True)
class Predictions:
    """A detector's results on a split."""

    split: Split
    results: Results
    classes: tuple[str, ...]  # those that the detector knows, which the results' labels index
    calibrated_on: str | None = None

    def labelled_as(self, classes: tuple[str, ...]) -> Results:
        """Without the detections of any other class, or of none."""
        labels = relabelling(self.classes, classes)[self.results.labels]
        return replace(self.results, labels=labels)[labels != UNKNOWN]


def score_files(path: str | Path, data: Sequence[str], thresholds_from: str | None = None) -> list[Scores]:
    """Scores a benchmark's official result files. Needs the labels only."""
    catalog = Catalog()
    held_out = None if thresholds_from is None else _read(Path(path), catalog.read(thresholds_from))
    return [score(_read(Path(path), catalog.read(spec)), held_out=held_out) for spec in data]


def score(found: Predictions, score_floor: float | None = None, held_out: Predictions | None = None) -> Scores:
    """`held_out` chooses each class's score threshold for LaECE, LaACE and LRP."""
    split, notes = found.split, list[str]()
    # A benchmark's own figures cover its own classes, whichever of them the detector knows.
    classes = split.known_classes
    results, objects = found.labelled_as(classes), objects_of(split, classes, unknown=False)
    metrics: Metrics = {}
    if split.benchmark == "kitti":
        metrics |= _kitti_metrics(found, notes) | quick_coco_metrics(results, objects, classes)
    seen = objects_of(split, found.classes, unknown=True)
    if split.benchmark != "kitti" or (seen.labels == UNKNOWN).any():
        metrics |= open_set_metrics(found.results, seen, found.classes, split.eleven_point)
    if split.benchmark == "coco":
        # pycocotools breaks ties between scores by image id.
        rank = np.argsort(np.argsort(split.image_ids))
        by_id = replace(results, images=rank[results.images]), replace(objects, images=rank[objects.images])
        metrics |= coco_metrics(*by_id, classes)
    if missed := [classes[i] for i in np.unique(objects.labels) if find_class(classes[i], found.classes) == UNKNOWN]:
        notes.append(f"The model has no class {', '.join(missed)}. On {split.name}, AP and LRP count them as missed.")

    thresholds = None
    if held_out is not None:
        require_apart(held_out.split, split)
        thresholds = lrp_thresholds(held_out.labelled_as(classes), objects_of(held_out.split, classes, unknown=False))
    metrics |= calibration_metrics(results, objects, thresholds)
    if found.calibrated_on:
        metrics["known_flagged"] = known_flagged(found.results, seen)
        notes.append(f"{split.name}: as calibrated on {found.calibrated_on}. --raw gives the model's own figures.")
    fitted_on = held_out.split.name if held_out else None
    return Scores(split.name, metrics, split.eleven_point, score_floor, split.benchmark, fitted_on, tuple(notes))


def require_apart(held_out: Split, split: Split) -> None:
    scenes = {record.scene for record in held_out.records}
    if shared := [record.id for record in split.records if record.scene in scenes]:
        raise EdetError(
            f"Thresholds cannot come from {held_out.name}: it shares {len(shared):,} images with {split.name}, "
            f"such as {shared[0]}."
        )


def save_results(folder: Path, found: Predictions) -> None:
    split = found.split
    if split.benchmark == "kitti":
        kitti_results.write_results(folder / "detections", found.labelled_as(kitti.TYPES), split)
        return
    # COCO's format has no place for unknown objects, so its splits get both.
    voc_results.write_results(folder / "detections", found.results, replace(split, classes=found.classes))
    if split.benchmark == "coco":
        coco_results.write_results(folder / "detections.json", found.labelled_as(split.classes), split)


def _read(path: Path, split: Split) -> Predictions:
    if not path.exists():
        raise EdetError(f"There is no result file or folder {path}.")
    if path.is_file():
        results = coco_results.read_results(path, split)
        labels = relabelling(split.classes, split.known_classes)[results.labels]
        return Predictions(split, replace(results, labels=labels), split.known_classes)
    if split.benchmark == "kitti":
        return Predictions(split, kitti_results.read_results(path, split), kitti.TYPES)
    classes = voc_results.known_classes(path, split)
    return Predictions(split, voc_results.read_results(path, replace(split, classes=classes)), classes)


def _image_numbers(counts: list[int]) -> np.ndarray:
    return np.repeat(np.arange(len(counts)), counts)


def objects_of(split: Split, classes: tuple[str, ...], unknown: bool) -> Objects:
    """Labelled by `classes`. Objects of other classes are unknown, or without `unknown` left out."""
    records = split.records
    boxes, crowd = np.concatenate([r.boxes for r in records]), np.concatenate([r.crowd for r in records])
    columns = {
        "images": _image_numbers([len(record.labels) for record in records]),
        "labels": relabelling(split.classes, classes)[np.concatenate([record.labels for record in records])],
        "boxes": boxes,
        "ignored": np.concatenate([record.difficult for record in records]) | crowd,
        "crowd": crowd,
        "areas": np.concatenate([r.areas for r in records]) if split.benchmark == "coco" else area(boxes),
    }
    return Objects(**{key: column[unknown | (columns["labels"] != UNKNOWN)] for key, column in columns.items()})


def _kitti_metrics(found: Predictions, notes: list[str]) -> Metrics:
    tables = [record.kitti_rows for record in found.split.records if record.kitti_rows is not None]
    rows = np.concatenate(tables)
    objects = kitti.KittiObjects(
        _image_numbers(list(map(len, tables))), rows[:, 0], rows[:, 1], rows[:, 2], rows[:, 3:]
    )
    counts = {f"{n}/{d}": int(objects.valid(n, d).sum()) for n in kitti.CLASSES for d in kitti.DIFFICULTIES}
    if few := [f"{key} ({count})" for key, count in counts.items() if 0 < count <= kitti.RECALL_STEPS]:
        notes.append(
            f"With 40 objects or fewer, the devkit's AP stays below 100 even if all are found. "
            f"On {found.split.name}: {', '.join(few)}."
        )
    return kitti.kitti_metrics(found.labelled_as(kitti.TYPES), objects)
