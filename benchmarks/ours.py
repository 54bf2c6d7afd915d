"""edet's side: a shipped evidential experiment, through the objects that its commands use."""

import torch

from benchmarks.workload import Work, Workload
from edet.data.transforms import Sample, collate, object_slots
from edet.engine.devices import autocast
from edet.engine.learner import Learner


def prepare(load: Workload) -> Work:
    config = load.config
    model = config.model.build(tuple(map(str, range(load.num_classes))))
    samples = [Sample(*image, seed=number) for number, image in enumerate(zip(*load.data(), strict=True))]
    batch = collate(samples, load.size, object_slots(len(samples[0].boxes)))
    if load.training:
        learner = Learner(model, config.train, load.device, load.dtype)
        learner.steps_done = config.train.steps * 9 // 10  # every annealed term is on by then
        return lambda: learner.step([batch])

    model.to(load.device, memory_format=torch.channels_last).eval().requires_grad_(False)  # type: ignore[call-overload]

    @torch.no_grad()
    def predict() -> object:
        with autocast(load.device, load.dtype):
            return model.predict(batch.to(load.device))

    return predict
