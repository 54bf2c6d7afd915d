"""Scores as text tables."""

from collections.abc import Sequence
from dataclasses import dataclass

from tabulate import tabulate

from edet.metrics import calibration, kitti
from edet.metrics.boxes import Metrics
from edet.metrics.open_set import MATCH_IOU, WI_RECALL

_ACCURACY = {
    "moderate": "KITTI's AP at moderate difficulty, over its classes. Higher is better.",
    "AP": "COCO's average precision, over IoU 0.5 to 0.95. Higher is better.",
    "AP50": "The same at IoU 0.5.",
    "AP75": "The same at IoU 0.75.",
    "AP_small": "AP on objects under 32² pixels.",
    "AP_medium": "AP on those between.",
    "AP_large": "AP on objects over 96² pixels.",
}
_OPEN_SET = {
    "mAP_K": "Mean average precision of the known classes. Higher is better.",
    "AP_U": "Average precision of the unknown class. Higher is better.",
    "WI": "Share of known-class detections that lie on unknown objects. Lower is better.",
    "AOSE": "Number of known-class detections on unknown objects. Lower is better.",
    "recall_K": "Share of known objects found, by class. Higher is better.",
    "recall_U": "Share of unknown objects found as unknown. Higher is better.",
}
_CALIBRATION = {
    "D-ECE": "Gap between scores and how often they are right. Lower is better.",
    "LaECE": "Gap between scores and IoU, in bins. Lower is better.",
    "LaACE": "The same, detection by detection.",
    "LRP": "Misses, false detections and loose boxes together. Lower is better.",
    "box_coverage": "Share of objects inside their 90% interval. It should be near 90.",
    "box_width": "Width of those intervals, as a share of the object's side. Lower is better.",
    "known_flagged": "Share of detected known objects called unknown. It should be near the rate asked for.",
}
HEADLINE_METRICS = _ACCURACY | _OPEN_SET | _CALIBRATION  # each with its meaning


@dataclass(frozen=True)
class Scores:
    """One split's metrics, with what a reader needs to interpret them."""

    split: str
    metrics: Metrics
    eleven_point: bool
    score_floor: float | None  # None for result files, which are scored as they are
    benchmark: str = "voc"
    thresholds_from: str | None = None  # the split that chose the score thresholds of LaECE, LaACE and LRP
    notes: tuple[str, ...] = ()

    @property
    def accuracy(self) -> float | None:
        """The figure by which weights count as better."""
        return self.metrics["moderate" if self.benchmark == "kitti" else "mAP_K"]


def cell(value: float | int | None) -> str:
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.2f}"


def table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return tabulate(rows, headers, disable_numparse=True, colalign=["left"] + ["right"] * (len(headers) - 1))


def summary_table(all_scores: Sequence[Scores]) -> str:
    tables = []
    for group in (_ACCURACY, _OPEN_SET, _CALIBRATION):
        keys = [key for key in group if any(key in scores.metrics for scores in all_scores)]
        having = [scores for scores in all_scores if scores.metrics.keys() & keys]
        if rows := [[scores.split, *(cell(scores.metrics.get(key)) for key in keys)] for scores in having]:
            tables.append(table(["split", *keys], rows))
    return "\n\n".join([*tables, protocol_notes(all_scores)])


def per_class_table(scores: Scores) -> str:
    return table(*per_class_rows(scores))


def per_class_rows(scores: Scores) -> tuple[list[str], list[list[str]]]:
    """Headers, then rows."""
    if scores.benchmark == "kitti":
        columns = {f"{d} {r}": f"{p}{{}}/{d}" for r, p in (("R40", ""), ("R11", "R11/")) for d in kitti.DIFFICULTIES}
        columns["AP50"] = "AP50/{}"
    else:
        columns = {key: f"{key}/{{}}" for key in ("AP", "recall", "AOSE")}
    rows = [[name, *(cell(scores.metrics[key.format(name)]) for key in columns.values())] for name in _classes(scores)]
    if scores.benchmark != "kitti":
        rows.append(["unknown", cell(scores.metrics["AP_U"]), cell(scores.metrics["recall_U"]), "-"])
    # On a COCO split a bare "AP" would read as COCO's.
    return [scores.split, *("VOC AP" if key == "AP" else key for key in columns)], rows


def protocol_notes(all_scores: Sequence[Scores]) -> str:
    first, benchmarks, notes = all_scores[0], {scores.benchmark for scores in all_scores}, []
    if "kitti" in benchmarks:
        notes.append(
            "moderate: the mean over classes of the KITTI devkit's R40 AP. Every other KITTI column knows only "
            "cars, pedestrians and cyclists, so there a detection on a van or a DontCare region is false."
        )
    if any("AOSE" in scores.metrics for scores in all_scores):
        eleven_point = [scores.split for scores in all_scores if scores.eleven_point]
        notes.append(
            f"OpenDet's protocol: IoU > {MATCH_IOU}, WI at recall {WI_RECALL}, all-point AP"
            + (f" (11-point on {', '.join(eleven_point)})." if eleven_point else ".")
        )
    least, fitted_on = calibration.LEAST_SCORE, first.thresholds_from
    notes += [
        f"D-ECE and box_coverage: scores from {least}, COCO's matching at IoU {calibration.MATCH_IOU}, classes "
        f"pooled, {calibration.DECE_BINS} bins, 90% intervals.",
        "LaECE, LaACE and LRP: any overlap matches; scores from "
        + (f"each class's best threshold on {fitted_on}." if fitted_on else f"{least} (see --thresholds-from)."),
        "Score floor: that of the result files; none is added."
        if first.score_floor is None
        else f"Score floor: {first.score_floor}.",
    ]
    for scores in all_scores:
        key = "{}/moderate" if scores.benchmark == "kitti" else "AP/{}"
        if absent := [name for name in _classes(scores) if scores.metrics[key.format(name)] is None]:
            notes.append(f"Left out of the means on {scores.split}, having no objects there: {', '.join(absent)}.")
        notes += scores.notes
    return "\n".join(notes)


def _classes(scores: Scores) -> Sequence[str]:
    if scores.benchmark == "kitti":
        return kitti.CLASSES
    return [key.removeprefix("AP/") for key in scores.metrics if key.startswith("AP/")]
