"""VOC average precision and the open-set metrics, as OpenDet's evaluator (Han et al. 2022) defines them."""

import numpy as np

from edet.labels import UNKNOWN
from edet.metrics.boxes import Metrics, Objects, Results, best_overlaps, envelope, mean_of_defined

MATCH_IOU = 0.5
WI_RECALL = 0.8


def open_set_metrics(
    results: Results, objects: Objects, classes: tuple[str, ...], eleven_point: bool = False
) -> Metrics:
    """Percentages, except for AOSE, a count; None where undefined. Per-class keys are `AP/NAME` and so on."""
    order = np.lexsort((-results.scores, results.labels))
    images, labels, boxes = results.images[order], results.labels[order], results.boxes[order]

    stride = len(classes) + 1
    iou, matched = best_overlaps(
        images * stride + labels, boxes, objects.images * stride + objects.labels, objects.boxes
    )
    overlapping = np.flatnonzero(iou > MATCH_IOU)
    counted = np.ones(len(labels), dtype=bool)  # a match with an ignored object is neither right nor wrong
    counted[overlapping] = ~objects.ignored[matched[overlapping]]
    hit = np.zeros(len(labels), dtype=bool)  # the best-scoring match takes the object; later ones are false
    hit[overlapping[np.unique(matched[overlapping], return_index=True)[1]]] = True
    hit &= counted

    unknown = objects.labels == UNKNOWN
    on_unknown = best_overlaps(images, boxes, objects.images[unknown], objects.boxes[unknown])[0] > MATCH_IOU

    precisions: list[float | None] = []
    recalls: list[float | None] = []
    errors, wilderness_errors, wilderness_total = [], 0, 0
    for label in [*range(len(classes)), UNKNOWN]:
        rows = slice(*np.searchsorted(labels, [label, label + 1]))
        total = int(np.sum((objects.labels == label) & ~objects.ignored))
        hits, attempts = hit[rows].cumsum(), counted[rows].cumsum()
        recall = hits / max(total, 1)
        precisions.append(100 * average_precision(recall, hits / attempts.clip(min=1), eleven_point) if total else None)
        recalls.append(100 * float(recall.max(initial=0)) if total else None)
        errors.append(int(on_unknown[rows].sum()))
        if label != UNKNOWN and len(recall):
            rank = int(np.abs(recall - WI_RECALL).argmin())
            wilderness_errors += int(on_unknown[rows][: rank + 1].sum())
            wilderness_total += int(attempts[rank])

    metrics: Metrics = {
        "mAP_K": mean_of_defined(precisions[:-1]),
        "AP_U": precisions[-1],
        "WI": 100 * wilderness_errors / wilderness_total if wilderness_total else None,
        "AOSE": sum(errors[:-1]),
        "recall_K": mean_of_defined(recalls[:-1]),
        "recall_U": recalls[-1],
    }
    for label, name in enumerate(classes):
        metrics |= {
            f"AP/{name}": precisions[label],
            f"recall/{name}": recalls[label],
            f"AOSE/{name}": errors[label],
        }
    return metrics


def average_precision(recall: np.ndarray, precision: np.ndarray, eleven_point: bool) -> float:
    """The area under the precision envelope, for curves [N] ordered by falling score."""
    curve = envelope(precision)
    if eleven_point:
        return float(np.append(curve, 0)[np.searchsorted(recall, np.arange(0, 1.1, 0.1))].mean())
    return float(np.diff(recall, prepend=0) @ curve)
