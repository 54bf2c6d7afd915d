"""`edet report`: running models on one split, for the page."""

import logging
from collections.abc import Sequence
from pathlib import Path

from edet import distributed
from edet.data.catalog import Catalog
from edet.data.checks import first_gap, read_checked
from edet.data.records import Split
from edet.engine.devices import choose_device, process_group
from edet.engine.evaluation import as_predictions, predict_on_all_ranks
from edet.engine.predictor import Predictor, predictor_of
from edet.engine.run import Run
from edet.engine.scoring import objects_of, score
from edet.engine.sources import Published, open_source
from edet.errors import EdetError
from edet.files import require_suffix, write_text
from edet.labels import UNKNOWN
from edet.report.findings import Findings
from edet.report.page import report_page

log = logging.getLogger(__name__)


def write_report(runs: Sequence[str], out: Path, data: str | None, device: str, best: bool, raw: bool) -> None:
    """A calibrated run is shown both raw and calibrated."""
    require_suffix(out, ".html")
    sources, catalog = list(map(open_source, runs)), Catalog()
    (split,) = read_checked(catalog, [data or _default_split(sources[0], catalog)])
    for source in sources:  # before the slow part
        if not raw and (stored := source.load_calibration(best)):
            stored.require_unseen(split)
    models, pictured = [], []
    with process_group(choose_device(device)):
        for source in sources:
            versions = {source.name: True}
            if not raw and source.load_calibration(best):
                versions = {f"{source.name}, raw": True, f"{source.name}, calibrated": False}
            for name, is_raw in versions.items():
                models.append(_findings(name, predictor_of(source, device, best, (), raw=is_raw), split))
            pictured.append(models[-1])
        if distributed.is_main():
            write_text(out, report_page(models, pictured))
    log.info("Wrote %s", out)


def _default_split(source: Run | Published, catalog: Catalog) -> str:
    """The first of its test splits, or else validation splits, that is here; best of all, with unknown objects."""
    present = []
    for spec in source.config.data.test or source.config.data.val:
        if first_gap(catalog, spec) is None:
            present.append(spec)
            if (objects_of(catalog.read(spec), source.classes, unknown=True).labels == UNKNOWN).any():
                return spec
    if not present:
        raise EdetError(f"None of the test splits of {source.name} is here. Name a split with --data NAME:SPLIT.")
    return present[0]


def _findings(name: str, predictor: Predictor, split: Split) -> Findings:
    detections = predict_on_all_ranks(predictor, split.records)
    found, classes = as_predictions(split, detections, predictor), predictor.classes
    objects, scores = objects_of(split, classes, unknown=True), score(found, predictor.config.model.score_floor)
    return Findings(
        name, split.with_classes(classes), detections, found.results, objects, split.labels_among(classes), scores
    )
