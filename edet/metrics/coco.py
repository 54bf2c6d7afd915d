"""COCO average precision. Means leave out classes with no objects, and equal scores rank by image number."""

import contextlib
import io
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params

from edet.metrics.boxes import Metrics, Objects, Results, area, envelope, to_xywh
from edet.metrics.matching import Matcher

_PROTOCOL = Params("bbox")
_MOST_DETECTIONS = 100  # of a class in an image
_IOU_50, _IOU_75 = 0, 5  # places among the ten thresholds


def coco_metrics(results: Results, objects: Objects, classes: tuple[str, ...]) -> Metrics:
    """`AP`, `AP50`, `AP75`, `AP50/NAME`, `AP_small`, `AP_medium` and `AP_large`, by pycocotools."""
    images = np.union1d(np.append(results.images, 0), objects.images).tolist()
    truth = _annotations(objects, area=objects.areas, iscrowd=objects.crowd)
    found = _annotations(results, area=area(results.boxes), score=results.scores)
    with contextlib.redirect_stdout(io.StringIO()):  # it narrates every step
        evaluator = COCOeval(*(_data_set(images, len(classes), part) for part in (truth, found)), "bbox")
        evaluator.params.maxDets = [_MOST_DETECTIONS]
        evaluator.evaluate()
        evaluator.accumulate()
    every, *by_size = np.moveaxis(evaluator.eval["precision"][..., 0], -1, 0)
    sizes = zip(_PROTOCOL.areaRngLbl[1:], by_size, strict=True)
    return _summary(every, classes) | {f"AP_{size}": _mean(precision) for size, precision in sizes}


def quick_coco_metrics(results: Results, objects: Objects, classes: tuple[str, ...]) -> Metrics:
    """The same figures but for those by size, where they are a sideline: pycocotools would take most of the time."""
    results = results[np.lexsort((results.images, -results.scores))]
    matcher = Matcher(results, objects)
    precision = np.full((len(_PROTOCOL.iouThrs), len(_PROTOCOL.recThrs), len(classes)), -1.0)
    for row, threshold in enumerate(_PROTOCOL.iouThrs):
        matched, _, counted = matcher.match(threshold)
        for label, total in zip(*np.unique(objects.labels[~objects.ignored], return_counts=True), strict=True):
            hits = (matched[counted & (results.labels == label) & (matcher.ranks < _MOST_DETECTIONS)] >= 0).cumsum()
            curve = envelope(hits / np.arange(1, len(hits) + 1))
            precision[row, :, label] = np.append(curve, 0)[np.searchsorted(hits / total, _PROTOCOL.recThrs)]
    return _summary(precision, classes)


def _summary(precision: np.ndarray, classes: tuple[str, ...]) -> Metrics:
    """precision: [IoU, recall, class], and −1 for a class with no objects."""
    metrics = {"AP": _mean(precision), "AP50": _mean(precision[_IOU_50]), "AP75": _mean(precision[_IOU_75])}
    return metrics | {f"AP50/{name}": _mean(precision[_IOU_50, :, label]) for label, name in enumerate(classes)}


def _annotations(part: Objects | Results, **more: np.ndarray) -> list[dict[str, Any]]:
    columns = {
        "id": np.arange(len(part.labels)) + 1,  # pycocotools reads 0 as "no match"
        "image_id": part.images,
        "category_id": part.labels,
        "bbox": to_xywh(part.boxes),
        **more,
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _data_set(images: list[int], num_classes: int, annotations: list[dict[str, Any]]) -> COCO:
    data = COCO()
    categories = [{"id": label} for label in range(num_classes)]
    data.dataset = {"images": [{"id": i} for i in images], "categories": categories, "annotations": annotations}
    data.createIndex()
    return data


def _mean(precision: np.ndarray) -> float | None:
    defined = precision[precision >= 0]
    return 100 * float(defined.mean()) if defined.size else None
