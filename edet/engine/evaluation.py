"""Scoring a model, or saved result files, on splits."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np

from edet import distributed
from edet.data.catalog import Catalog
from edet.data.checks import read_checked
from edet.data.images import load_image
from edet.data.records import Record, Split
from edet.data.voc_results import known_classes, read_results, write_results
from edet.engine.devices import process_group
from edet.engine.predictor import Predictor, load
from edet.errors import EdetError
from edet.files import write_text
from edet.metrics.boxes import Objects, Results
from edet.metrics.open_set import Metrics, open_set_metrics
from edet.progress import progress_bar
from edet.report.drawing import draw_detections
from edet.report.tables import Scores
from edet.structures import Detections

log = logging.getLogger(__name__)

_PICTURES = 8


def evaluate(
    run: str | Path,
    data: str | Sequence[str] | None = None,
    device: str = "auto",
    best: bool = False,
    overrides: Sequence[str] = (),
) -> dict[str, Metrics]:
    """`{"NAME:SPLIT": {metric: value}}` for `data`, which defaults to the run's test splits."""
    return {scores.split: scores.metrics for scores in score_run(run, data, device, best, overrides)}


def score_run(
    run: str | Path, data: str | Sequence[str] | None, device: str, best: bool, overrides: Sequence[str]
) -> list[Scores]:
    predictor = load(run, device, best, overrides)
    specs = [data] if isinstance(data, str) else data
    splits = read_checked(Catalog(), specs or predictor.config.data.test, skip_missing=not specs)
    if not splits:
        raise EdetError(f"None of the test splits of {run} is here to score. Name a split with --data NAME:SPLIT.")
    # Figures from other settings must not replace the run's own.
    folder = None if overrides else Path(run) / ("eval-best" if best else "eval")
    with process_group(predictor.device):
        return score_model(predictor, splits, folder)


def score_files(folder: str | Path, data: Sequence[str]) -> list[Scores]:
    """Scores a folder of VOC devkit result files. Needs the labels only."""
    catalog, scores = Catalog(), []
    for spec in data:
        split = catalog.read(spec)
        split = split.with_classes(known_classes(Path(folder), split))
        scores.append(_score(read_results(Path(folder), split), split, score_floor=None))
    return scores


def score_model(predictor: Predictor, splits: list[Split], folder: Path | None = None) -> list[Scores]:
    """Every rank gets the same scores. With a `folder`, result files and pictures are saved under it."""
    # The benchmark's splits share most of their images, so each file is predicted once.
    records = {record.origin: record for split in splits for record in split.records}
    found = dict(zip(records, _predict_on_all_ranks(predictor, list(records.values())), strict=True))
    all_scores = []
    for original in splits:
        split = original.with_classes(predictor.classes)
        detections = [found[record.origin] for record in split.records]
        results = _as_results(detections)
        all_scores.append(_score(results, split, predictor.config.model.postprocess.score_floor))
        if folder is not None and distributed.is_main():
            try:
                _save(
                    folder / quote(split.name.replace(":", "-"), safe=""),
                    split,
                    detections,
                    results,
                    all_scores[-1],
                )
            except OSError as error:
                log.warning("The result files for %s were not saved: %s", split.name, error)
    return all_scores


def _predict_on_all_ranks(predictor: Predictor, records: list[Record]) -> list[Detections]:
    ranks = distributed.world_size()
    share = [record.image for record in records[distributed.rank() :: ranks]]
    mine: list[Detections] | EdetError
    try:
        bar = progress_bar(predictor.stream(share), desc="evaluating", total=len(share), leave=False, unit="image")
        mine = list(bar)
    except EdetError as error:  # shared below, so that no rank is left waiting
        mine = error
    shares = []
    for part in distributed.gather_objects(mine):
        if isinstance(part, EdetError):
            raise part
        shares.append(part)
    return [shares[number % ranks][number // ranks] for number in range(len(records))]


def _image_numbers(counts: list[int]) -> np.ndarray:
    return np.repeat(np.arange(len(counts)), counts)


def _as_results(detections: list[Detections]) -> Results:
    return Results(
        images=_image_numbers([len(found) for found in detections]),
        labels=np.concatenate([found.labels.numpy() for found in detections]),
        boxes=np.concatenate([found.boxes.numpy() for found in detections], dtype=np.float64),
        scores=np.concatenate([found.scores.numpy() for found in detections], dtype=np.float64),
    )


def _score(results: Results, split: Split, score_floor: float | None) -> Scores:
    records = split.records
    objects = Objects(
        images=_image_numbers([len(record.labels) for record in records]),
        labels=np.concatenate([record.labels for record in records]),
        boxes=np.concatenate([record.boxes for record in records]),
        ignored=np.concatenate([record.difficult | record.crowd for record in records]),
    )
    metrics = open_set_metrics(results, objects, split.classes, split.eleven_point)
    return Scores(split.name, metrics, split.eleven_point, score_floor)


def _save(folder: Path, split: Split, detections: list[Detections], results: Results, scores: Scores) -> None:
    write_results(folder / "detections", results, split)
    write_text(folder / "metrics.json", json.dumps(scores.metrics, indent=1))
    (folder / "pictures").mkdir(exist_ok=True)
    for number in np.unique(np.linspace(0, len(detections) - 1, _PICTURES, dtype=int)):
        record = split.records[number]
        picture = draw_detections(load_image(record.image), detections[number])
        picture.save(folder / "pictures" / f"{quote(record.id, safe='')}.png")
    log.info("Result files and pictures for %s are in %s", split.name, folder)
