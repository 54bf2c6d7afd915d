"""A run from start to end: check the data, start or resume, train, and test."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import product
from pathlib import Path

import numpy as np
import torch

from edet import distributed
from edet.config import Config, DataConfig, load_config
from edet.data.catalog import Catalog
from edet.data.checks import describe, read_checked
from edet.data.own import parse_own
from edet.data.records import Record, Split, merged_classes
from edet.data.stream import TrainingStream
from edet.data.transforms import InputConfig
from edet.engine.calibrating import calibrate_model
from edet.engine.devices import choose_device, choose_dtype, process_group
from edet.engine.evaluation import score_model
from edet.engine.fitting import fit_result
from edet.engine.learner import Learner
from edet.engine.loop import Loop
from edet.engine.predictor import Predictor
from edet.engine.run import Run, results_folder
from edet.engine.scoring import require_apart
from edet.engine.sources import open_source, with_architecture
from edet.engine.stored_calibration import StoredCalibration
from edet.errors import EdetError, suggest
from edet.files import naming_a_full_disk
from edet.labels import UNKNOWN, UNKNOWN_NAME, find_class
from edet.metrics.boxes import area
from edet.report.tables import Scores

log = logging.getLogger(__name__)

_SMALL_SIDE = 8


def train(experiment: str | Path, overrides: Sequence[str] = (), out: str | Path | None = None) -> Path:
    """Trains a shipped experiment or a YAML file, or resumes it. Returns the run folder, `runs/NAME` by default."""
    return train_and_test(experiment, overrides, out)[0]


def train_and_test(
    experiment: str | Path, overrides: Sequence[str], out: str | Path | None, testing: bool = True
) -> tuple[Path, list[Scores]]:
    config = load_config(experiment, overrides)
    own = parse_own(str(experiment))
    folder = Path(out or Path("runs") / (own.title if own else Path(experiment).stem))
    device = choose_device(config.runtime.device)
    with process_group(device):
        if config.train.batch_size < distributed.world_size():
            raise EdetError(
                f"train.batch_size={config.train.batch_size} is too small for {distributed.world_size()} ranks."
            )
        config = distributed.value_of_main(with_architecture(config, folder) if distributed.is_main() else config)
        catalog, data = Catalog(), config.data
        classes, records = _read_training_data(catalog, data)
        _warn_of_small_objects(records, config.input)
        fitting = read_checked(catalog, config.data_to_fit)
        validation = read_checked(catalog, data.val, skip_missing=True)
        test = read_checked(catalog, data.test if testing else (), skip_missing=True)
        for held_out, split in product(fitting, test):
            require_apart(held_out, split)
        run = Run(folder, config, classes)
        with run.claimed() if distributed.is_main() else nullcontext():
            learner = _start_or_resume(run, device)
            if learner.steps_done < config.train.steps or learner.validation_due:
                with naming_a_full_disk(folder):  # TensorBoard's writes
                    Loop(run, learner, _stream(records, config), validation).run_to_end()
            if distributed.is_main() and not run.finished:
                fit_result(run, learner, records, fitting)
                run.save_weights(learner.result.state_dict())
            log.info("Training has ended. The run is in %s", folder)
            predictor = Predictor(learner.result_to_score(), config, device)
            if (stored := _calibration(run, predictor, catalog, validation)) is not None:
                predictor = predictor.calibrated(stored)
            results = folder / results_folder(best=False, calibrated=stored is not None)
            return folder, score_model(predictor, test, results) if test else []


def _calibration(run: Run, predictor: Predictor, catalog: Catalog, validation: list[Split]) -> StoredCalibration | None:
    """The one that the run has, or else a new one if its configuration asks for that."""
    stored = distributed.value_of_main(run.load_calibration() if distributed.is_main() else None)
    if stored is not None and stored.changed_settings(run.config):
        stored = None
    if not run.config.calibration.after_training or (stored is not None and stored.defaults == run.config.calibration):
        return stored
    try:
        if not validation:
            raise EdetError("There are no validation images.")
        return calibrate_model(run, predictor, catalog, validation)
    except EdetError as error:
        log.warning("The run is trained, but %s. %s", "keeps its earlier fit" if stored else "not calibrated", error)
        return stored


def _read_training_data(catalog: Catalog, config: DataConfig) -> tuple[tuple[str, ...], list[Record]]:
    """The known classes, and the records labelled by them."""
    splits = read_checked(catalog, config.train)
    names = merged_classes(splits)
    for name in config.unknown:
        if find_class(name, names) == UNKNOWN:
            raise EdetError(
                f"data.unknown names '{name}', which is no class of the training data. {suggest(name, names)}"
            )
    classes = tuple(name for name in names if find_class(name, (*config.unknown, UNKNOWN_NAME)) == UNKNOWN)
    records = [record for split in splits for record in split.with_classes(classes).records]
    if not any(record.trainable.any() for record in records):
        raise EdetError(f"{', '.join(config.train)} has no objects of known classes to train on.")
    log.info("Training on %s", describe(records, classes))
    return classes, records


def _warn_of_small_objects(records: list[Record], config: InputConfig) -> None:
    scales = [config.resized(r.height, r.width, config.test_short_side)[0] / r.height for r in records]
    sides = np.concatenate(
        [area(r.boxes[r.trainable]) ** 0.5 * scale for r, scale in zip(records, scales, strict=True)]
    )
    if (share := np.mean(sides < _SMALL_SIDE)) > 0.25:
        log.warning(
            "%.0f%% of the objects are under %d pixels once resized, and will be hard to find. Raise "
            "input.train_short_sides, input.test_short_side and input.max_long_side.",
            *(100 * share, _SMALL_SIDE),
        )


def _start_or_resume(run: Run, device: torch.device) -> Learner:
    """Only the first rank reads files, so the nodes need not share the run folder."""
    config, main = run.config, distributed.is_main()
    weights = distributed.value_of_main(run.load_weights() if main and run.finished else None)
    checkpoint = distributed.value_of_main(run.load_checkpoint() if main and weights is None else None)
    starting = main and weights is None and checkpoint is None

    torch.manual_seed(config.seed)
    model = config.model.build(run.classes, load_pretrained=starting and config.model.weights is None)
    if starting and config.model.weights is not None:
        earlier = open_source(config.model.weights)
        try:
            model.start_from(earlier.load_weights(), earlier.classes, earlier.config.model)
        except RuntimeError as error:
            raise EdetError(f"model.weights={earlier.name} is another architecture: {error}") from error
    dtype = choose_dtype(config.runtime.precision, device)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True  # batches come in a few bucket sizes, so choosing kernels pays back
    learner = Learner(model, config.train, device, dtype)
    try:
        if weights is not None:
            learner.result.load_state_dict(weights)
            learner.steps_done = config.train.steps
        elif checkpoint is not None:
            learner.load_state_dict(checkpoint)
            log.info("Resuming from step %d.", learner.steps_done)
    except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise EdetError(f"What is saved in {run.folder} does not fit its configuration: {error!r:.500}") from error
    log.info("Running on %d × %s in %s.", distributed.world_size(), device.type, str(dtype).removeprefix("torch."))
    return learner


def _stream(records: list[Record], config: Config) -> TrainingStream:
    sizes = config.train.batch_size, config.runtime.images_per_pass
    return TrainingStream(records, config.input, config.seed, *sizes, distributed.rank(), distributed.world_size())
