"""`edet calibrate`: fitting a finished run to held-out images."""

import logging
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from edet import distributed
from edet.calibration.fitted import OPEN_SET_FLAG_RATE, Calibration
from edet.calibration.fitting import fit
from edet.data.catalog import Catalog
from edet.data.checks import read_checked
from edet.data.fingerprints import fingerprints, seen_before
from edet.data.records import Split
from edet.engine.devices import choose_device, process_group
from edet.engine.evaluation import predict_on_all_ranks
from edet.engine.predictor import Predictor, predictor_of
from edet.engine.run import Run
from edet.engine.scoring import objects_of
from edet.engine.sources import open_source
from edet.engine.stored_calibration import StoredCalibration
from edet.errors import EdetError, MissingDataError
from edet.structures import INTERVAL_LEVEL

log = logging.getLogger(__name__)


def calibrate(
    run: str | Path,
    data: str | Sequence[str] | None = None,
    flag_rate: float | None = None,
    scores: str | None = None,
    intervals: str | None = None,
    device: str = "auto",
    best: bool = False,
) -> Calibration:
    """Fits on `data`, by default the run's validation splits, and stores the fit in the run in place of any earlier.

    `flag_rate` is the share of known objects to call unknown, `scores` is isotonic, platt or raw, and `intervals` is
    spread or size. Their defaults are the run's `calibration` settings.
    """
    opened = open_source(run)
    if not isinstance(opened, Run):
        raise EdetError(f"{run} has no run folder to keep a calibration in. Fine-tune it first, with model.weights.")
    choices = {"flag_rate": flag_rate, "scores": scores, "intervals": intervals}
    overrides = [f"calibration.{key}={value}" for key, value in choices.items() if value is not None]
    specs = [data] if isinstance(data, str) else data or opened.config.data.val
    if not specs:
        raise EdetError(f"{run} has no validation split. Name held-out images with --data NAME:SPLIT.")
    # The lock keeps training from replacing the weights that are being fitted.
    with process_group(choose_device(str(device))), opened.locked() if distributed.is_main() else nullcontext():
        predictor, catalog = predictor_of(opened, device, best, overrides, raw=True), Catalog()
        return calibrate_model(opened, predictor, catalog, read_checked(catalog, specs), best).calibration


def calibrate_model(
    run: Run, predictor: Predictor, catalog: Catalog, splits: list[Split], best: bool = False
) -> StoredCalibration:
    """Every rank gets the same fit, and the first stores it."""
    held_out = _held_out(run, catalog, splits)
    settings = predictor.config.calibration
    if settings.flag_rate is None:
        settings = settings.model_copy(update={"flag_rate": OPEN_SET_FLAG_RATE * run.config.model.says_unknown})
    detections = predict_on_all_ranks(predictor.calibrated(None), held_out.records)
    labelled = np.all([split.labels_among(run.classes) for split in splits], axis=0)
    calibration = fit(detections, objects_of(held_out, run.classes, unknown=True), labelled, settings)
    stored = StoredCalibration.of(calibration, run.config, held_out.name, fingerprints(held_out.records))
    if distributed.is_main():
        run.save_calibration(stored, best)
    log.info(
        "Calibrated %s on %s images of %s.\n%s", run.name, f"{len(detections):,}", held_out.name, _summary(calibration)
    )
    return stored


def _held_out(run: Run, catalog: Catalog, splits: list[Split]) -> Split:
    """The splits as one, without the images that the run learnt from or is tested on."""
    name = ", ".join(split.name for split in splits)
    records = list({r.origin: r for split in splits for r in split.with_classes(run.classes).records}.values())
    total = len(records)
    for key, specs in {"data.train": run.config.data_to_learn, "data.test": run.config.data.test}.items():
        for spec in specs:
            try:
                marks = fingerprints(catalog.read(spec).records, like=records)
            except MissingDataError:
                log.warning("%s is not here, so edet cannot check that %s shares no images with it.", spec, name)
                marks = set()
            shared = seen_before(records, set().union(*distributed.gather_objects(marks)))  # nodes may differ
            if all(shared):
                raise EdetError(
                    f"Cannot calibrate on {name}: its images are also in {spec}, the run's {key}. Calibration needs "
                    "images that the model is neither trained nor scored on."
                )
            if any(shared):
                log.warning(
                    "Leaving out %d of the %d images of %s, which are also in %s.", sum(shared), total, name, spec
                )
            records = [record for record, is_shared in zip(records, shared, strict=True) if not is_shared]
    return replace(splits[0], name=name, classes=run.classes, records=records, benchmark="voc")


def _summary(calibration: Calibration) -> str:
    objects = len(calibration.box_errors)

    def give_or_take(share: float) -> str:
        return f"{share:.1%} ± {2 * math.sqrt(share * (1 - share) / objects):.1%}"

    flags = "none. Ask for them with --flag-rate"
    if calibration.flag_rate:
        threshold, rate = calibration.uncertainty_threshold, give_or_take(calibration.flag_rate)
        flags = f"u above {threshold:.3g}, for {rate} of known objects"
    return (
        f"Unknown flags: {flags}.\n"
        f"Box intervals: by each box's {calibration.intervals}, covering {give_or_take(INTERVAL_LEVEL)}.\n"
        f"± is two standard errors for {objects:,} detected objects. It holds on images like these."
    )
