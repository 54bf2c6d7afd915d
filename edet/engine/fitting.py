"""What a method fits after training: on labelled images that it did not train on, or on some that it did."""

import copy
import math
from collections.abc import Iterator

import torch

from edet.data.images import load_image
from edet.data.records import Record, Split
from edet.data.transforms import InputConfig, collate, make_sample, object_slots
from edet.engine.devices import autocast
from edet.engine.learner import Learner
from edet.engine.run import Run
from edet.progress import progress_bar
from edet.structures import Batch


@torch.no_grad()
def fit_result(run: Run, learner: Learner, training: list[Record], splits: list[Split]) -> None:
    """Fits the learner's result, and the run's best weights if it has any. `splits` are the held-out ones."""
    held_out = [record for split in splits for record in split.with_classes(run.classes).records]
    wanted = run.config.model.training_images_to_fit
    if not (held_out or wanted):
        return
    models = [learner.result.eval()]
    if run.has_best:
        models.append(copy.deepcopy(models[0]))
        models[1].load_state_dict(run.load_weights(best=True))
    for model in models:
        with autocast(learner.device, learner.dtype):
            if held_out:
                model.fit(_batches(held_out, run.config.input, learner.device))
            if wanted:
                evenly_spaced = training[:: math.ceil(len(training) / wanted)]
                model.fit_on_training_images(_batches(evenly_spaced, run.config.input, learner.device))
    if run.has_best:
        run.save_weights(models[1].state_dict(), best=True)


def _batches(records: list[Record], config: InputConfig, device: torch.device) -> Iterator[Batch]:
    """One image each, as it is tested, with its unknown objects too."""
    for seed, record in enumerate(progress_bar(records, desc="fitting", leave=False, unit="image")):
        size, single = config.resized(record.height, record.width, config.test_short_side), ~record.crowd
        sample = make_sample(load_image(record.image), size, record.boxes[single], record.labels[single], seed=seed)
        yield collate([sample], config.canvas([size]), object_slots(len(sample.boxes))).to(device)
