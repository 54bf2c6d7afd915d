"""Scores as text tables."""

from collections.abc import Sequence
from dataclasses import dataclass

from tabulate import tabulate

from edet.metrics.open_set import MATCH_IOU, WI_RECALL, Metrics

_HEADLINE = ("mAP_K", "AP_U", "WI", "AOSE", "recall_K", "recall_U")
_PER_CLASS = ("AP", "recall", "AOSE")


@dataclass(frozen=True)
class Scores:
    """One split's metrics, with what a reader needs to interpret them."""

    split: str
    metrics: Metrics
    eleven_point: bool
    score_floor: float | None  # None for result files, which are scored as they are


def cell(value: float | int | None) -> str:
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.2f}"


def table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return tabulate(rows, headers, disable_numparse=True, colalign=["left"] + ["right"] * (len(headers) - 1))


def summary_table(all_scores: Sequence[Scores]) -> str:
    rows = [[scores.split, *(cell(scores.metrics[key]) for key in _HEADLINE)] for scores in all_scores]
    return f"{table(['split', *_HEADLINE], rows)}\n\n{protocol_notes(all_scores)}"


def per_class_table(scores: Scores) -> str:
    rows = [[name, *(cell(scores.metrics[f"{key}/{name}"]) for key in _PER_CLASS)] for name in _classes(scores)]
    rows.append(["unknown", cell(scores.metrics["AP_U"]), cell(scores.metrics["recall_U"]), "-"])
    return table([scores.split, *_PER_CLASS], rows)


def protocol_notes(all_scores: Sequence[Scores]) -> str:
    floor = all_scores[0].score_floor
    eleven_point = [scores.split for scores in all_scores if scores.eleven_point]
    notes = [
        f"OpenDet's protocol: IoU > {MATCH_IOU}, WI at recall {WI_RECALL}, all-point AP"
        + (f" (11-point on {', '.join(eleven_point)})." if eleven_point else "."),
        "Score floor: that of the result files; none is added." if floor is None else f"Score floor: {floor}.",
    ]
    for scores in all_scores:
        if absent := [name for name in _classes(scores) if scores.metrics[f"AP/{name}"] is None]:
            notes.append(f"Left out of the means on {scores.split}, having no objects there: {', '.join(absent)}.")
    return "\n".join(notes)


def _classes(scores: Scores) -> list[str]:
    return [key.removeprefix("AP/") for key in scores.metrics if key.startswith("AP/")]
