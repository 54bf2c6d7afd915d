"""Scoring a model on splits."""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from edet import distributed
from edet.data.catalog import Catalog
from edet.data.checks import read_checked
from edet.data.images import load_image
from edet.data.records import Record, Split
from edet.engine.devices import process_group
from edet.engine.predictor import Predictor, predictor_of
from edet.engine.run import results_folder
from edet.engine.scoring import Predictions, require_apart, save_results, score
from edet.engine.sources import open_source
from edet.errors import EdetError
from edet.files import file_name, write_text
from edet.metrics.boxes import Metrics
from edet.progress import progress_bar
from edet.report.drawing import draw_detections
from edet.report.tables import Scores
from edet.structures import Detections, as_results

log = logging.getLogger(__name__)

_PICTURES = 8


def evaluate(
    run: str | Path,
    data: str | Sequence[str] | None = None,
    device: str = "auto",
    best: bool = False,
    overrides: Sequence[str] = (),
    thresholds_from: str | None = None,
    raw: bool = False,
) -> dict[str, Metrics]:
    """`{"NAME:SPLIT": {metric: value}}` for `data`, which defaults to the run's test splits.

    `thresholds_from` is a split of other images, on which LaECE, LaACE and LRP choose each class's least score.
    `raw` leaves out the run's calibration.
    """
    all_scores = score_run(run, data, device, best, overrides, thresholds_from, raw)
    return {scores.split: scores.metrics for scores in all_scores}


def score_run(
    run: str | Path,
    data: str | Sequence[str] | None,
    device: str,
    best: bool,
    overrides: Sequence[str],
    thresholds_from: str | None = None,
    raw: bool = False,
) -> list[Scores]:
    source, catalog = open_source(run), Catalog()
    predictor = predictor_of(source, device, best, overrides, raw=raw)
    specs = [data] if isinstance(data, str) else data
    splits = read_checked(catalog, specs or predictor.config.data.test, skip_missing=not specs)
    if not splits:
        raise EdetError(f"None of the test splits of {run} is here to score. Name a split with --data NAME:SPLIT.")
    held_out = None if thresholds_from is None else read_checked(catalog, [thresholds_from])[0]
    if held_out is not None:
        for split in splits:  # before the slow part
            require_apart(held_out, split)
    # Figures from other settings must not replace the run's own.
    folder = None if overrides or held_out else source.folder / results_folder(best, predictor.stored is not None)
    with process_group(predictor.device):
        return score_model(predictor, splits, folder, held_out)


def score_model(
    predictor: Predictor,
    splits: list[Split],
    folder: Path | None = None,
    held_out: Split | None = None,
    after_image: Callable[[], None] = lambda: None,
) -> list[Scores]:
    """Every rank gets the same scores. With a `folder`, result files and pictures are saved under it."""
    if predictor.stored is not None:
        for split in splits:
            predictor.stored.require_unseen(split)
    # The benchmark's splits share most of their images, so each file is predicted once.
    records = {record.origin: record for split in filter(None, [*splits, held_out]) for record in split.records}
    by_origin = dict(zip(records, predict_on_all_ranks(predictor, list(records.values()), after_image), strict=True))

    def detections_on(split: Split) -> list[Detections]:
        return [by_origin[record.origin] for record in split.records]

    fitting = as_predictions(held_out, detections_on(held_out), predictor) if held_out else None
    all_scores = []
    for split in splits:
        found = as_predictions(split, detections_on(split), predictor)
        all_scores.append(score(found, predictor.config.model.score_floor, fitting))
        if folder is not None and distributed.is_main():
            try:
                own_folder = folder / file_name(split.name.replace(":", "-"), safe="@")
                _save(own_folder, found, detections_on(split), all_scores[-1])
            except OSError as error:
                log.warning("The result files for %s were not saved: %s", split.name, error)
    return all_scores


def predict_on_all_ranks(
    predictor: Predictor, records: list[Record], after_image: Callable[[], None] = lambda: None
) -> list[Detections]:
    """An `EdetError` on one rank, also from `after_image`, is raised on all."""
    ranks = distributed.world_size()
    share = [record.image for record in records[distributed.rank() :: ranks]]
    mine, failure = [], None
    try:
        for found in progress_bar(
            predictor.stream(share), desc="evaluating", total=len(share), leave=False, unit="image"
        ):
            mine.append(found)
            after_image()
    except EdetError as error:
        failure = error
    shares = []
    for part in distributed.gather_objects(failure or mine):
        if isinstance(part, EdetError):
            raise part
        shares.append(part)
    return [shares[number % ranks][number // ranks] for number in range(len(records))]


def as_predictions(split: Split, detections: list[Detections], predictor: Predictor) -> Predictions:
    calibrated_on = None if predictor.stored is None else predictor.stored.fitted_on
    return Predictions(split, as_results(detections), predictor.classes, calibrated_on)


def _save(folder: Path, found: Predictions, detections: list[Detections], scores: Scores) -> None:
    save_results(folder, found)
    write_text(folder / "metrics.json", json.dumps(scores.metrics, indent=1))
    (folder / "pictures").mkdir(exist_ok=True)
    for number in np.unique(np.linspace(0, len(detections) - 1, _PICTURES, dtype=int)):
        record = found.split.records[number]
        picture = draw_detections(load_image(record.image), detections[number])
        picture.save(folder / "pictures" / f"{file_name(record.id)}.png")
    log.info("Result files and pictures for %s are in %s", found.split.name, folder)
